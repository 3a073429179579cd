-- Reads one lock. Writes nothing.
--
-- KEYS[1]  the lock
-- ARGV[1]  its kind, as the client names it
-- Reply    form ('' if free or another library's), a latch's count, then one row per
--          holder and per waiter, the waiters in order:
--          id, role, weight, ms since, ms left, token, who. Another library's have the role 'j'.

--include format
--include entry
--include plain

local key = KEYS[1]
local plain = ARGV[1] == 'plain' and call('GET', key)
local fields, values = plain and {} or call('HGETALL', key), {}
for at = 1, #fields, 2 do
  values[fields[at]] = fields[at + 1]
end
local state, now, left = values[STATE], clock(), call('PTTL', key)
local reply = { state and form_of(state) or '', 0 }

local function add_row(id, entry)
  if entry.deadline > now then
    reply[#reply + 1] =
      { id, entry.role, entry.weight, now - entry.since, entry.deadline - now, entry.token, entry.who }
  end
end

if plain then
  local id, entry = plain_entry(key, plain)
  if id then
    add_row(id, entry)
  else
    reply[3] = { foreign_label(plain), 'j', 1, 0, left, 0, '' }
  end
elseif not state then
  for field in pairs(values) do
    reply[#reply + 1] = { field, 'j', 1, 0, left, 0, '' }
  end
elseif (tonumber(values[LATCH_END]) or NEVER) < now then
  reply[1] = ''
elseif reply[1] == LATCH_FORM then
  reply[2] = select(2, unpack_at(LATCH, state))
elseif sub(state, 1, 2) == THIN then
  add_row(thin_entry(key, state))
else
  for id, text in pairs(values) do
    if #id == ID_BYTES and sub(text, 1, 1) ~= WAITING then
      add_row(id, read_entry(text))
    end
  end
  local id = select(7, unpack_at(HEADER, state))
  while values[id] do
    local entry = read_entry(values[id])
    add_row(id, entry)
    values[id], id = nil, entry.following
  end
end
return reply
