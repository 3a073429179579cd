-- One lock's hash, read on demand and written back once, with its waiters as a linked list.
--
-- Takes  entry, ending, plain
-- Gives  open and save; between them the header as locals, and get, touch, enqueue, dequeue,
--        set_holder_deadline, set_field, remove, has_expired and notice_stall

-- The fields for the end of the grace after a stall, and for a sweep that is under way.
local GRACE, SWEEP = 'grace', 'sweep'
-- The field for the limit that a claim has taken a semaphore over, and when that was.
local OVERDRAWN, OVERDRAFT = 'overdrawn', '<dd'
-- The earliest deadline when it began, and the earliest that it has found. Its cursor follows.
local SWEEP_PROGRESS = '<dd'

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
-- Other fields to write, or to delete if false. The grace's end, once read. A sweep under way.
local other_fields, grace_end, progress
-- The id of a record follows the header, so that no path need look for one.
local has_record
local may_expire_sooner

local function get(id)
  local entry = entries[id]
  if entry == nil then
    local text = existed and not is_plain and call('HGET', key, id)
    entry = text and read_entry(text)
    entries[id] = entry
  end
  return entry
end

local function kept_until(entry)
  return entry.role == WAITING and entry.deadline + LONGEST_STALL or entry.deadline
end

local function touch(id, entry)
  entries[id], dirty[id], changed = entry, true, true
  if entry then
    expiry = math.max(expiry, kept_until(entry))
  end
end

local function set_field(name, value)
  other_fields[name], changed = value, true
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
  other_fields, grace_end, progress, has_record, may_expire_sooner = {}, nil, nil, false, false
  if state then
    form, has_record = form_of(state), sub(state, HEADER_BYTES + 1) == RECORD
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
    .. (has_record and RECORD or '')
  local thin = no_ttl == 0 and form == MUTEX and holders == 1 and waiters == 0 and entries[newcomer]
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
  if progress then
    other_fields[SWEEP] = pack(SWEEP_PROGRESS, progress.began, progress.soonest) .. progress.cursor
  end
  for name, value in pairs(other_fields) do
    if value then
      written[written_length + 1], written[written_length + 2] = name, value
      written_length = written_length + 2
    else
      deleted_length = deleted_length + 1
      deleted[deleted_length] = name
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
    expiry = waiters == 0 and deadline or math.max(deadline, now + WAITER_LEASE + LONGEST_STALL)
  end
  if progress then
    progress.soonest = math.min(progress.soonest, deadline)
  end
  touch(id, entry)
end

-- The key must not outlast its other holders by the long life of an entry that has gone.
local function review_expiry(entry)
  may_expire_sooner = may_expire_sooner
    or entry.deadline + EXPIRY_STEP > expiry and (entry.role == DETACHED or entry.deadline > now + LONG_LEASE)
end

local function remove(id, entry)
  if id == RECORD then
    has_record = false
    set_field(RESULT, false)
  end
  if entry.role == WAITING then
    dequeue(id, entry)
  else
    used, holders = used - entry.weight, holders - 1
    if holders == 0 then
      earliest = NEVER
    end
    review_expiry(entry)
  end
  touch(id, false)
end

local function end_of_grace()
  grace_end = grace_end or tonumber(call('HGET', key, GRACE)) or 0
  return grace_end
end

-- The deadline, or for a silent waiter the end of the grace if that is later.
local function last_chance(entry)
  local is_silent = entry.role == WAITING and entry.deadline <= now + SILENT_BELOW
  return is_silent and math.max(entry.deadline, end_of_grace()) or entry.deadline
end

local function has_expired(entry)
  return last_chance(entry) <= now
end

-- The server stalls for 5 s, and every waiter's entry runs out. Whoever came back first would drop
-- the others and go first. So if even the last to arrive is silent, all get a grace, once.
local function notice_stall()
  local last = waiters > 0 and get(tail)
  if last and last.deadline <= now + SILENT_BELOW and last.deadline > now - LONGEST_STALL
    and end_of_grace() < last.deadline - WAITER_LEASE + STALL_GRACE then
    grace_end = now + STALL_GRACE
    set_field(GRACE, grace_end)
  end
end
