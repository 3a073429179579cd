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

local form, plain
for at = locks, 1, -1 do
  local state, id = redis.pcall('HGET', KEYS[at], STATE), ARGV[2 + at]
  form, plain = nil, nil
  if state and state.err then
    local holder, entry = plain_entry(KEYS[at], call('GET', KEYS[at]))
    plain = holder == id and entry.role == HOLDING and entry
  elseif is_thin_hold(state, id) then
    form = MUTEX
  else
    local text = call('HGET', KEYS[at], id)
    local entry = text and read_entry(text)
    form = entry and entry.role == HOLDING and entry.deadline > now and form_of(state)
  end
  if not form and not plain then
    return { 0 }
  end
end

local field = form == MUTEX and LAST_WRITE or LAST_WRITE .. ARGV[3]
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
