-- Adds to a quorum's roster on one server, and reads it.
--
-- KEYS[1]  the roster
-- ARGV     the longest lease in ms (0 only reads), the run ids of the founding servers
-- Reply    the longest lease recorded (0 if there is no roster), the founders' run ids

local key = KEYS[1]
local longest = tonumber(call('HGET', key, 'longest')) or 0
local founders = call('HGET', key, 'founders') or ''
if tonumber(ARGV[1]) > 0 then
  longest = math.max(longest, tonumber(ARGV[1]))
  founders = founders == '' and ARGV[2] or founders
  call('HSET', key, 'longest', longest, 'founders', founders)
end
return { longest, founders }
