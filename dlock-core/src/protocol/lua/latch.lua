-- The countdown latch.
--
-- KEYS[1]  the latch, and the channel on which its waiters are woken
-- ARGV     'read' | 'confirm' | 'set' id count lifetime | 'down' participant
--          | 'delete' id of the call that set it;
--          then the command that publishes here, and not after
-- Reply    form ('' if unset), count, the id of the call that set it

--include format
--include entry
--include ending

local key, verb = KEYS[1], ARGV[1]
-- Long enough for every waiter's next poll to see the zero.
local LEAST_TTL_AT_ZERO = 5000

if verb ~= 'read' and clock() > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('LATE the request reached the server too late')
end

local function wake_waiters()
  redis.pcall(ARGV[#ARGV - 1], key, '0')
end

local state, ends_at = read_if_alive(key, clock())
if not state and verb == 'set' then
  state = pack(LATCH, LATCH_FORM, ARGV[3], ARGV[2])
  call('HSET', key, STATE, state, LATCH_END, clock() + ARGV[4])
  wake_waiters()
elseif not state or form_of(state) ~= LATCH_FORM then
  return { state and form_of(state) or '', 0, '' }
end

local _, count, setter = unpack_at(LATCH, state)
if verb == 'delete' and setter == ARGV[2] then
  -- Unlike DEL, this takes no longer for many participants.
  call('UNLINK', key)
  wake_waiters()
  return { '', 0, '' }
elseif verb == 'confirm' then
  -- A write for a WAIT to be about. A full server takes it once the script has deleted.
  call('HDEL', key, NOBODY)
  call('HSET', key, STATE, state)
elseif verb ~= 'read' then
  if verb == 'down' and count > 0 and call('HSETNX', key, 'by' .. ARGV[2], '') == 1 then
    count = count - 1
    if count == 0 then
      if ends_at then
        call('HSET', key, LATCH_END, math.max(ends_at, clock() + LEAST_TTL_AT_ZERO))
      else
        -- Version 0.1 has set it.
        call('PEXPIRE', key, math.max(call('PTTL', key), LEAST_TTL_AT_ZERO))
      end
      wake_waiters()
    end
  end
  -- Written even by a repeat, so that a WAIT after it proves something.
  call('HSET', key, STATE, pack(LATCH, LATCH_FORM, count, setter))
end
return { LATCH_FORM, count, setter }
