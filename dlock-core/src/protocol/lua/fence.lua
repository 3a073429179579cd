-- Runs `body`, which is defined before this part, only if some holds still stand.
--
-- KEYS   the locks, then the body's keys
-- ARGV   number of locks, number of this write, an entry id per lock, the body's arguments;
--        then one that is unused, and not after
-- Reply  {1, what the body returned}, or {0} if a hold is gone

--include format
--include entry
--include plain

local locks, number, now = tonumber(ARGV[1]), tonumber(ARGV[2]), clock()
if now > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('LATE the request reached the server too late')
end

local is_held, is_alone, plain
for at = locks, 1, -1 do
  local state, id = redis.pcall('HGET', KEYS[at], STATE), ARGV[2 + at]
  is_held, is_alone, plain = true, true, nil
  if state and state.err then
    local holder, entry = plain_entry(KEYS[at], call('GET', KEYS[at]))
    plain = holder == id and entry.role == HOLDING and entry
    is_held = plain
  elseif not is_thin_hold(state, id) then
    local text = call('HGET', KEYS[at], id)
    local entry = text and read_entry(text)
    is_held = entry and entry.role == HOLDING and entry.deadline > now
    is_alone = is_held and form_of(state) == MUTEX and entry.weight == 1
  end
  if not is_held then
    return { 0 }
  end
end

local field = is_alone and LAST_WRITE or LAST_WRITE .. ARGV[3]
local last = plain and ARGV[3] .. plain.wrote or call('HGET', KEYS[1], field)
if last and sub(last, 1, ID_BYTES) == ARGV[3] and tonumber(sub(last, ID_BYTES + 1)) >= number then
  return redis.error_reply('REPEATED this write, or a later one, has already run')
elseif plain then
  plain.wrote = number
  call('SET', KEYS[1], plain_text(ARGV[3], plain), 'KEEPTTL')
else
  call('HSET', KEYS[1], field, ARGV[3] .. ARGV[2])
end

return { 1, (body({ unpack(KEYS, locks + 1) }, { unpack(ARGV, locks + 3, #ARGV - 2) })) }
