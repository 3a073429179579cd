-- A contended mutex in its steady state: the holder leaves, a waiter joins, or both. The general
-- path would do the same at twice the cost, and all who wait are held up by that.

-- Returns false, having changed nothing, in any other case.
local function hand_off(key, from, last, state)
  local _, shortcut, leaver, hints = unpack_at(OP, program, first_op + (from - 1) * OP_BYTES)
  local code, _, joiner, arguments, _, reserve = unpack_at(OP, program, first_op + (last - 1) * OP_BYTES)
  local leaves, joins = shortcut == SWAP or shortcut == FREE and hints == 0, code == WAIT
  if not (leaves and (joins or shortcut == FREE) or joins and shortcut == TAKE) or not mark_key
    or now > not_after then
    return false
  end
  state = state or try('HGET', key, STATE)
  if not state or state.err or sub(state, 1, 2) ~= MUTEX then
    return false
  end
  local _, _, holders, waiters, earliest, stored_expiry, head, tail = unpack_at(HEADER, state)
  if holders ~= 1 or waiters < 2 or earliest <= now then
    return false
  end
  local texts = call('HMGET', key, leaver, head, tail, joiner)
  local _, _, _, lease, deadline, _, _, wanted, _, second, who_at = unpack_at(ENTRY, texts[2])
  if leaves and (not texts[1] or sub(texts[1], 1, 1) == WAITING or deadline <= now)
    or joins and texts[4] then
    return false
  end

  local writes, at = { STATE, '', '', '', '', '', '', '' }, 2
  if leaves then
    local token, reserved = draw_tokens(wanted)
    earliest = deadline < now + lease and deadline or now + lease
    call('HDEL', key, leaver)
    writes[3], writes[4], at = head, pack(ENTRY, HOLDING, 1, 1, lease, earliest, now, token, reserved,
      NOBODY, NOBODY) .. sub(texts[2], who_at), 4
    wake(head, token, reserved, earliest)
    head, waiters = second, waiters - 1
  end
  if joins then
    -- An entry ends with the next waiter's id, and then who it is.
    writes[at + 1], writes[at + 2] = tail, sub(texts[3], 1, who_at - ID_BYTES - 1) .. joiner .. sub(texts[3], who_at)
    writes[at + 3], writes[at + 4] = joiner, pack(ENTRY, WAITING, 1, 1, ARGV[arguments], now + WAITER_LEASE,
      now, 0, reserve, tail, NOBODY) .. ARGV[arguments + 1]
    at, tail, waiters = at + 4, joiner, waiters + 1
  end
  local expiry = math.max(earliest, now + WAITER_LEASE)
  expiry = expiry + -expiry % 1000
  writes[2] = pack(HEADER, MUTEX, 1, 1, waiters, earliest, expiry, head, tail)
  -- Only a full server refuses this, and not after the HDEL.
  if type(try('HSET', key, unpack(writes, 1, at))) == 'table' then
    return false
  end
  if expiry ~= stored_expiry then
    call('PEXPIREAT', key, expiry)
  end
  if joins then
    report(last, QUEUED, NEVER)
  end
  return true
end

local is_done = true
for at = 1, #deferred, 4 do
  if hand_off(deferred[at], deferred[at + 1], deferred[at + 2], deferred[at + 3]) then
    deferred[at] = false
  else
    is_done = false
  end
end
