-- One step through the list of keys with no TTL.
--
-- KEYS[1]  the sorted set
-- ARGV     how many members to claim, how many to remove, those, and then a time and a member for
--          each to add; then two that are unused
-- Reply    the members that it has claimed

--include format

-- Other clients leave a claimed member alone for this long, and then its client may be dead.
local CLAIM_MS = 2000

local set, now, last_removed = KEYS[1], clock(), 2 + ARGV[2]
-- A full server lets a script write once it has deleted, even if it deleted nothing.
call('ZREM', set, '', unpack(ARGV, 3, last_removed))
if last_removed < #ARGV - 2 then
  call('ZADD', set, unpack(ARGV, last_removed + 1, #ARGV - 2))
end
local due = call('ZRANGEBYSCORE', set, '-inf', string.format('%d', now), 'LIMIT', 0, ARGV[1])
for _, member in ipairs(due) do
  call('ZADD', set, string.format('%d', now + CLAIM_MS), member)
end
return due
