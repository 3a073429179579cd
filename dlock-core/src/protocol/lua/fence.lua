-- Runs `body`, which is defined before this part, only if some holds still stand.
--
-- KEYS   the locks, then the body's keys
-- ARGV   number of locks, number of this write, an entry id per lock, the body's arguments;
--        then one that is unused, and not after
-- Reply  {1, what the body returned}, or {0} if a hold is gone

--include format
--include entry

local locks, number, now = tonumber(ARGV[1]), tonumber(ARGV[2]), clock()
if now > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('LATE the request reached the server too late')
end

local form
for at = locks, 1, -1 do
  local state, id = call('HGET', KEYS[at], STATE), ARGV[2 + at]
  if not is_thin_hold(state, id) then
    local text = call('HGET', KEYS[at], id)
    local entry = text and read_entry(text)
    if not entry or entry.role ~= HOLDING or entry.deadline <= now then
      return { 0 }
    end
  end
  form = form_of(state)
end

local field = form == MUTEX and LAST_WRITE or LAST_WRITE .. ARGV[3]
local last = call('HGET', KEYS[1], field)
if last and sub(last, 1, ID_BYTES) == ARGV[3] and tonumber(sub(last, ID_BYTES + 1)) >= number then
  return redis.error_reply('REPEATED this write, or a later one, has already run')
end
call('HSET', KEYS[1], field, ARGV[3] .. ARGV[2])

return { 1, (body({ unpack(KEYS, locks + 1) }, { unpack(ARGV, locks + 3, #ARGV - 2) })) }
