-- Does for a lock or a latch with no TTL what a TTL would do.
--
-- KEYS[1]  the lock
-- Reply    when it runs out, in ms; 0 if it is gone now, or has a TTL

--include format

local key = KEYS[1]
local stored = redis.pcall('HMGET', key, STATE, LATCH_END)
local state, expiry = stored[1], tonumber(stored[2])
if not state or call('PTTL', key) ~= -1 then
  return 0
end
local form = sub(state, 1, 2)
if form == MUTEX or form == RWLOCK or form == SEMAPHORE then
  expiry = select(6, unpack_at(HEADER, state))
end
if expiry and expiry < clock() then
  call('DEL', key)
  return 0
end
return expiry or 0
