-- Runs `body`, which is defined before this part, only if some holds still stand.
--
-- KEYS   the locks, then the body's keys
-- ARGV   number of locks, number of this write, an entry id and a weight per lock, the body's
--        arguments; then one that is unused, and not after
-- Reply  {1, what the body returned}; {2, its error}; or {0} if a hold is gone, or weighs less now

--include format
--include entry
--include plain

local locks, number, now = tonumber(ARGV[1]), tonumber(ARGV[2]), clock()
if now > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('LATE the request reached the server too late')
end

local is_held, is_alone, plain
for at = locks, 1, -1 do
  local state, id = redis.pcall('HGET', KEYS[at], STATE), sub(ARGV[2 + at], 1, ID_BYTES)
  is_held, is_alone, plain = true, true, nil
  if state and state.err then
    local holder, entry = plain_entry(KEYS[at], call('GET', KEYS[at]))
    plain = holder == id and entry.role == HOLDING and entry
    is_held = plain
  elseif not is_thin_hold(state, id) then
    local text = call('HGET', KEYS[at], id)
    local entry = text and read_entry(text)
    is_held = entry and entry.role == HOLDING and entry.deadline > now
      and math.ceil(entry.weight) >= tonumber(sub(ARGV[2 + at], ID_BYTES + 1))
    is_alone = is_held and form_of(state) == MUTEX and entry.weight == 1
  end
  if not is_held then
    return { 0 }
  end
end

local writer = sub(ARGV[3], 1, ID_BYTES)
local field = is_alone and LAST_WRITE or LAST_WRITE .. writer
local last = plain and writer .. plain.wrote or call('HGET', KEYS[1], field)
if last and sub(last, 1, ID_BYTES) == writer and tonumber(sub(last, ID_BYTES + 1)) >= number then
  return redis.error_reply('REPEATED this write, or a later one, has already run')
elseif plain then
  plain.wrote = number
  call('SET', KEYS[1], plain_text(writer, plain), 'KEEPTTL')
else
  call('HSET', KEYS[1], field, writer .. ARGV[2])
end

-- The user's errors go as text. One client fails a whole pipeline on an error inside a reply, and an
-- error that starts with BUSY would pass for the server's.
local function error_in(value)
  if type(value) ~= 'table' or value.err then
    return type(value) == 'table' and value.err
  end
  for _, item in ipairs(value) do
    local found = error_in(item)
    if found then
      return found
    end
  end
end

local ok, result = pcall(body, { unpack(KEYS, locks + 1) }, { unpack(ARGV, locks + 3, #ARGV - 2) })
local failure = error_in(result) or not ok and result
return (failure or not ok) and { 2, tostring(failure) } or { 1, result }
