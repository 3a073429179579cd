-- Reads one lock, or a page of a large one. Writes nothing.
--
-- KEYS[1]  the lock
-- ARGV     its kind as the client names it, the cursor ('0' at first), and 'result' to read that of a `once` too
-- Reply    form ('' if free or another library's), a latch's count, the next cursor, the time, the result or
--          '', then one row per holder and per waiter, the waiters of a small lock in order:
--          id, role, weight, ms since, ms left, token, who.
--
-- A role is as stored, or 'j' for another library's holder, 't' for a ticket, 'r' for a revoked hold, 'o' for
-- the record of a `once`, and 'l' for a semaphore's limit, which is then in place of the weight.

--include format
--include entry
--include plain

local key = KEYS[1]
local plain = ARGV[1] == 'plain' and call('GET', key)
local state, latch_end = unpack(plain and {} or call('HMGET', key, STATE, LATCH_END))
local now = clock()
local reply = { state and form_of(state) or '', 0, '0', now, ARGV[3] == 'result' and call('HGET', key, RESULT) or '' }

local function add_row(id, entry)
  local mark = entry.role == DETACHED and (entry.reserved == TICKET and 't' or entry.reserved == REVOKED and 'r')
  if entry.deadline > now then
    reply[#reply + 1] = {
      id, id == RECORD and 'o' or id == LIMIT and 'l' or mark or entry.role,
      id == LIMIT and entry.limit or entry.weight, now - entry.since, entry.deadline - now, entry.token, entry.who,
    }
  end
end

local function add_entries()
  local _, _, holders, waiters, _, _, id = unpack_at(HEADER, state)
  local is_small, waiting = holders + waiters <= PAGE and ARGV[2] == '0', {}
  local fields = is_small and call('HGETALL', key)
  if not is_small then
    reply[3], fields = unpack(call('HSCAN', key, ARGV[2], 'COUNT', PAGE))
  end
  for at = 1, #fields, 2 do
    local entry = #fields[at] == ID_BYTES and read_entry(fields[at + 1])
    if entry and entry.role == WAITING and is_small then
      waiting[fields[at]] = entry
    elseif entry then
      add_row(fields[at], entry)
    end
  end
  while waiting[id] do
    add_row(id, waiting[id])
    waiting[id], id = nil, waiting[id].following
  end
end

if plain then
  local id, entry = plain_entry(key, plain)
  if id then
    add_row(id, entry)
  else
    reply[#reply + 1] = { foreign_label(plain), 'j', 1, 0, call('PTTL', key), 0, '' }
  end
elseif not state then
  local fields, left = call('HGETALL', key), call('PTTL', key)
  for at = 1, #fields, 2 do
    reply[#reply + 1] = { fields[at], 'j', 1, 0, left, 0, '' }
  end
elseif (tonumber(latch_end) or NEVER) < now then
  reply[1] = ''
elseif reply[1] == LATCH_FORM then
  reply[2] = select(2, unpack_at(LATCH, state))
elseif sub(state, 1, 2) == THIN then
  add_row(thin_entry(key, state))
else
  add_entries()
end
return reply
