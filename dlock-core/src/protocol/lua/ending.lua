-- The end of a key that has no TTL.
--
-- Takes  format
-- Gives  read_if_alive

-- Returns a key's state, and its end if that is stored in it. One that has run out is deleted.
local function read_if_alive(key, time)
  local state, ends_at = unpack(call('HMGET', key, STATE, LATCH_END))
  local form = state and sub(state, 1, 2)
  if form == MUTEX or form == RWLOCK or form == SEMAPHORE then
    ends_at = select(6, unpack_at(HEADER, state))
  end
  ends_at = tonumber(ends_at)
  if ends_at and ends_at < time then
    call('DEL', key)
    return false
  end
  return state, ends_at
end
