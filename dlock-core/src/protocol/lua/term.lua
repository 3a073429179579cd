-- A heartbeat: writes a term's record, if that is still as the client last read it.
--
-- KEYS[1]  the record
-- ARGV     nothing, to read it; or the state that was read ('' for none), the new state, its head,
--          the stamp, and the record's own not after. Then one that is unused, and the request's
-- Reply    the time in ms, the state ('' for none), the stamp, and 1 if it wrote

--include format

local key, now = KEYS[1], clock()
local stored = call('HMGET', key, 'state', 'stamp')
local state, stamp = stored[1] or '', tonumber(stored[2]) or 0
if #ARGV == 2 or state ~= ARGV[1] or now > math.min(tonumber(ARGV[5]), tonumber(ARGV[7])) then
  return { now, state, stamp, 0 }
end

-- A stamp in the future comes from a clock that has since been set back.
stamp = math.max(stamp <= now and stamp or 0, tonumber(ARGV[4]))
-- A full server lets a script write once it has deleted, even if it deleted nothing.
call('HDEL', key, NOBODY)
if state == ARGV[2] then
  call('HSET', key, 'stamp', stamp)
else
  call('HSET', key, 'state', ARGV[2], 'head', ARGV[3], 'stamp', stamp)
end
return { now, ARGV[2], stamp, 1 }
