-- Writes the older of a term's two receipts anew, unless the newer is recent.
--
-- KEYS  the record, whose fields '1' and '2' say when each receipt was written, and the receipts
-- ARGV  the least time between two, in ms

--include format

local record, now = KEYS[1], clock()
local written = call('HMGET', record, '1', '2')
for index = 1, 2 do
  local time = tonumber(written[index]) or 0
  -- A time in the future comes from a clock that has since been set back.
  written[index] = time <= now and time or 0
end
if now - math.max(written[1], written[2]) < tonumber(ARGV[1]) then
  return 0
end

local older = written[1] <= written[2] and 1 or 2
-- A key that is only overwritten keeps its idle time while the server saves. And a full server lets a
-- script write once it has deleted.
call('DEL', KEYS[1 + older])
call('SET', KEYS[1 + older], 'receipt')
call('HSET', record, older, now)
return 1
