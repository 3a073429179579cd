-- One lock's hash, read on demand and written back once, with its waiters as a linked list.
--
-- Takes  entry, ending, plain
-- Gives  open and save; between them the header as locals, and get, touch, enqueue, dequeue,
--        set_holder_deadline, remove and sweep

local key, existed, changed, stored_expiry
-- Whether the key is to have no TTL.
local bare
-- Whether it is a plain lock's string, which reads as a hash with one holder.
local is_plain
local form, used, holders, waiters, earliest, expiry, head, tail
-- By id: the entries read so far (false if absent), and which of them to write or delete.
local entries, dirty
-- The last to be granted without waiting. Its client knows its token, so its hold can be thin.
local newcomer

local function get(id)
  local entry = entries[id]
  if entry == nil then
    local text = existed and not is_plain and call('HGET', key, id)
    entry = text and read_entry(text)
    entries[id] = entry
  end
  return entry
end

local function touch(id, entry)
  entries[id], dirty[id], changed = entry, true, true
  if entry and entry.deadline > expiry then
    expiry = entry.deadline
  end
end

local function open(lock_key, state)
  local id, holder
  if is_plain then
    id, holder = plain_entry(lock_key, call('GET', lock_key))
    state = id and THIN
  elseif state == nil then
    state = call('HGET', lock_key, STATE)
  end
  if state and sub(state, 1, 2) == LATCH_FORM then
    state = read_if_alive(lock_key, now)
  end
  key, existed, changed, entries, dirty = lock_key, state and true, false, {}, {}
  form, used, holders, waiters, earliest, expiry, head, tail = nil, 0, 0, 0, NEVER, 0, NOBODY, NOBODY
  if state then
    form = form_of(state)
    if sub(state, 1, 2) == THIN then
      if not is_plain then
        id, holder = thin_entry(key, state)
      end
      entries[id], dirty[id] = holder, true
      used, holders, earliest, expiry = 1, 1, holder.deadline, holder.deadline
    elseif form ~= LATCH_FORM then
      form, used, holders, waiters, earliest, expiry, head, tail = unpack_at(HEADER, state)
    end
  end
  stored_expiry, newcomer, bare = expiry, nil, false
end

local function call_in_chunks(command, values, length)
  for from = 1, length, CALL_ARGUMENTS do
    call(command, key, unpack(values, from, math.min(from + CALL_ARGUMENTS - 1, length)))
  end
end

local function save_plain()
  for id, entry in pairs(entries) do
    if entry then
      -- A full server lets a script write once it has deleted.
      call('DEL', key)
      call('SET', key, plain_text(id, entry))
      call('PEXPIRE', key, entry.deadline - now)
    end
  end
end

local function save()
  if not changed then
    return
  elseif holders + waiters == 0 then
    call('DEL', key)
    return
  elseif is_plain then
    return save_plain()
  end
  expiry = expiry + -expiry % EXPIRY_STEP
  local header = pack(HEADER, form, used, holders, waiters, earliest, expiry, head, tail)
  local thin = no_ttl == 0 and form == MUTEX and waiters == 0 and entries[newcomer]
  thin = thin and thin.role == HOLDING and thin.weight == 1 and thin
  if thin then
    header, entries[newcomer] = thin_text(newcomer, thin.token, thin.since, thin.who), false
  end
  local written, written_length, deleted, deleted_length = { STATE, header }, 2, { NOBODY }, 1
  for id in pairs(dirty) do
    local entry = entries[id]
    if entry then
      written[written_length + 1], written[written_length + 2] = id, entry_text(entry)
      written_length = written_length + 2
    else
      deleted[deleted_length + 1], deleted[deleted_length + 2] = id, LAST_WRITE .. id
      deleted_length = deleted_length + 2
    end
  end
  -- A full server lets a script write once it has deleted, even if it deleted nothing.
  if existed then
    call_in_chunks('HDEL', deleted, deleted_length)
  end
  call_in_chunks('HSET', written, written_length)
  if thin then
    call('PEXPIRE', key, thin.deadline - now)
  else
    set_expiry(key, expiry, stored_expiry, bare)
  end
end

local function enqueue(id, entry)
  entry.role, entry.previous = WAITING, tail
  if tail == NOBODY then
    head = id
  else
    local last = get(tail)
    last.following = id
    touch(tail, last)
  end
  tail, waiters = id, waiters + 1
  touch(id, entry)
end

-- The first waiter's `previous` is never read, which saves a write on every hand-off.
local function dequeue(id, entry)
  local previous, following = id == head and NOBODY or entry.previous, entry.following
  if previous == NOBODY then
    head = following
  else
    get(previous).following = following
    touch(previous, entries[previous])
  end
  if following == NOBODY then
    tail = previous
  elseif previous ~= NOBODY then
    get(following).previous = previous
    touch(following, entries[following])
  end
  waiters = waiters - 1
end

local function set_holder_deadline(id, entry, deadline)
  entry.deadline = deadline
  if holders == 1 or deadline < earliest then
    earliest = deadline
  end
  if holders == 1 then
    expiry = waiters == 0 and deadline or math.max(deadline, now + WAITER_LEASE)
  end
  touch(id, entry)
end

local function remove(id, entry)
  if entry.role == WAITING then
    dequeue(id, entry)
  else
    used, holders = used - entry.weight, holders - 1
    if holders == 0 then
      earliest = NEVER
    end
  end
  touch(id, false)
end

-- Removes every expired entry.
local function sweep()
  local fields = is_plain and {} or call('HGETALL', key)
  for at = 1, #fields, 2 do
    local id = fields[at]
    if #id == ID_BYTES and entries[id] == nil then
      entries[id] = read_entry(fields[at + 1])
    end
  end
  local soonest = NEVER
  for id, entry in pairs(entries) do
    if entry and entry.deadline <= now then
      remove(id, entry)
    elseif entry and entry.role ~= WAITING and entry.deadline < soonest then
      soonest = entry.deadline
    end
  end
  -- Spacing sweeps by their cost keeps many holders that expire one by one from taking n * n.
  earliest, changed = math.max(soonest, now + math.floor(holders / 50)), true
end
