-- Runs `body`, which is defined before this part, only if some holds still stand.
--
-- KEYS   the locks, then the body's keys
-- ARGV   'write', 'release' or 'read'; the number of locks; the number of this write, or for a read
--        that of the write which it must follow, or 0; per lock an entry id, a weight and perhaps
--        a token; the body's arguments; then one that is unused, and not after
-- Reply  {1, 1 if it has released the lock, what the body returned}; the same with 2 and its error;
--        {0} if a hold is gone or weighs less now, or a read has come before its write;
--        or {3} if this write, or a later one, has already run

--include format
--include entry
--include plain

local READERS_NUMBERS_BYTES = 1024
local verb, locks, number, now = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), clock()
if now > tonumber(ARGV[#ARGV]) then
  return redis.error_reply('LATE the request reached the server too late')
end

local state, is_alone, is_reader, plain
for at = locks, 1, -1 do
  local id = sub(ARGV[3 + at], 1, ID_BYTES)
  -- A repeated acquire makes a released entry again, and a late write of its first hold finds it.
  -- That entry has a higher token.
  local weight, token = string.match(ARGV[3 + at], '^(%d+) ?(%d*)', ID_BYTES + 1)
  token = tonumber(token) or math.huge
  local is_held
  state, is_alone, is_reader, plain = redis.pcall('HGET', KEYS[at], STATE), true, false, nil
  if state and state.err then
    local holder, entry = plain_entry(KEYS[at], call('GET', KEYS[at]))
    plain = holder == id and entry.role == HOLDING and entry
    is_held = plain
  elseif is_thin_hold(state, id) then
    is_held = unpack_at(THIN_STAMP, state, 3 + ID_BYTES) <= token
  else
    local text = call('HGET', KEYS[at], id)
    local entry = text and read_entry(text)
    is_held = entry and entry.role == HOLDING and entry.deadline > now
      and math.ceil(entry.weight) >= tonumber(weight) and entry.token <= token
    is_alone = is_held and form_of(state) == MUTEX and entry.weight == 1
    is_reader = is_held and form_of(state) == RWLOCK and entry.weight == 1
  end
  if not is_held then
    return { 0 }
  end
end

local writer = sub(ARGV[4], 1, ID_BYTES)
local field = is_alone and LAST_WRITE or LAST_WRITE .. writer
local stored = number > 0 and (plain and writer .. plain.wrote or call('HGET', KEYS[1], field))
local written = stored and sub(stored, 1, ID_BYTES) == writer and sub(stored, ID_BYTES + 1) or '0'
if verb == 'read' then
  if number > 0 and tonumber(written) ~= number then
    return { 0 }
  end
elseif is_reader and string.find(written .. ' ', ' ' .. ARGV[3] .. ' ', 1, true)
  or not is_reader and tonumber(written) >= number then
  return { 3 }
elseif plain then
  plain.wrote = number
  call('SET', KEYS[1], plain_text(writer, plain), 'KEEPTTL')
elseif is_reader then
  -- Readers that share an entry write in any order, so their latest numbers are all kept.
  call('HSET', KEYS[1], field, writer .. sub(' ' .. written .. ' ' .. ARGV[3], -READERS_NUMBERS_BYTES))
else
  call('HSET', KEYS[1], field, writer .. ARGV[3])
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

local ok, result = pcall(body, { unpack(KEYS, locks + 1) }, { unpack(ARGV, locks + 4, #ARGV - 2) })
local failure = error_in(result) or not ok and result
-- Only a mutex that nothing else has touched, so that there is nobody to grant it to.
local is_untouched = verb == 'release' and (is_thin_hold(state, writer) or sub(state, HEADER_BYTES + 1) == writer)
local released = is_untouched and call('DEL', KEYS[1]) or 0
return (failure or not ok) and { 2, released, tostring(failure) } or { 1, released, result }
