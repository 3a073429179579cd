-- The weighted FIFO queue under the mutex, the read-write lock and the semaphore.
--
-- Takes  store, with a key open
-- Gives  promote, take_form, is_revoked, and a function for each operation on a queue

local function admit(id, entry, deadline)
  entry.role, entry.since = HOLDING, now
  entry.token, entry.reserved = draw_tokens(entry.reserved)
  used, holders = used + entry.weight, holders + 1
  set_holder_deadline(id, entry, deadline)
end

-- A semaphore's own limit comes before those of the requests.
local function limit_for(asked)
  local stored = form == SEMAPHORE and get(LIMIT)
  return stored and stored.limit or asked
end

-- Such a request would hold up all behind it. At a limit of zero, all wait alike.
local function can_never_fit(weight, limit)
  return limit_for(limit) > 0 and weight > limit_for(limit)
end

-- A grant with no deadline, which makes the waiter's client ask again.
local function send_away(id, entry)
  pushes[#pushes + 1] = pack(PUSH, id, 0, 0, 0)
  remove(id, entry)
end

-- Whether `promote` has stopped at a page, and left the rest to the next operation.
local is_behind

-- Grants to waiters from the front for as long as they fit, and tells each one's client.
local function promote()
  is_behind = false
  for _ = 1, PAGE do
    local id, entry = head, head ~= NOBODY and mark_key and get(head)
    if entry and has_expired(entry) then
      remove(id, entry)
    elseif entry and can_never_fit(entry.weight, entry.limit) then
      send_away(id, entry)
    elseif entry and used + entry.weight <= limit_for(entry.limit) then
      dequeue(id, entry)
      -- Only the waiter's own short lease, since it may be dead. A live one extends it.
      admit(id, entry, math.min(last_chance(entry), now + entry.lease))
      pushes[#pushes + 1] = pack(PUSH, id, entry.token, entry.reserved, entry.deadline)
    else
      return
    end
  end
  is_behind = true
end

local function get_live(id)
  local entry = get(id)
  if entry and has_expired(entry) then
    remove(id, entry)
    return false
  end
  return entry
end

local function is_revoked(entry)
  return entry.role == DETACHED and entry.reserved == REVOKED
end

local function report_entry(index, id, entry)
  if entry.role == WAITING then
    report(index, QUEUED, (is_behind or progress) and now or id == head and earliest or NEVER, waiters)
  else
    -- A permit's ticket does not have the limit, which a claim needs.
    local limit = form == SEMAPHORE and pack('<d', entry.limit) or nil
    report(index, GRANTED, entry.deadline, entry.token, entry.reserved, limit)
  end
end

-- What a record is reported as. It is stored as a mutex, which release 0.1 knows to be taken.
local RECORD_FORM = '1O'

-- A run that is not to be retried has its record already while it holds the lock.
local function is_recorded()
  return has_record and holders == 1
end

-- Whether the lock is, or now becomes, of the wanted form.
local function take_form(index, wanted)
  if form ~= wanted and holders + waiters > 0 then
    sweep()
  end
  if is_recorded() or form == LATCH_FORM or (form ~= wanted and holders + waiters > 0) then
    report(index, WRONG_KIND, 0, 0, 0, is_recorded() and RECORD_FORM or form)
    return false
  end
  form = wanted
  return true
end

local function acquire(index, code, id, arguments, reserve)
  local wanted_form, weight, limit = unpack_at(SHAPE, ARGV[arguments + 2])
  if not take_form(index, wanted_form) then
    return
  end
  local entry = get_live(id)
  if entry then
    -- A repeat. It writes, so that a WAIT after it proves something.
    touch(id, entry)
    return report_entry(index, id, entry)
  end
  local is_free = waiters == 0 and used + weight <= limit_for(limit)
  if can_never_fit(weight, limit) then
    return report(index, OVER_LIMIT, 0, limit_for(limit))
  elseif not is_free and code == TRY then
    return report(index, BUSY, earliest, used)
  end
  entry = {
    role = WAITING, weight = weight, limit = limit, lease = tonumber(ARGV[arguments]),
    deadline = now + WAITER_LEASE, since = now, token = 0, reserved = reserve,
    previous = NOBODY, following = NOBODY, who = ARGV[arguments + 1],
  }
  if is_free then
    admit(id, entry, now + entry.lease)
    newcomer = id
  else
    enqueue(id, entry)
  end
  report_entry(index, id, entry)
end

local function peek(index, arguments)
  local wanted_form, _, limit = unpack_at(SHAPE, ARGV[arguments + 2])
  if take_form(index, wanted_form) then
    report(index, ROOM, 0, math.max(limit_for(limit) - used, 0))
  end
end

-- Those at the front go in `promote`, and so all dead waiters do, however long the lock is held.
local function drop_dead_behind(waiter)
  for _ = 1, PAGE do
    if waiter.following == NOBODY or get_live(waiter.following) then
      return
    end
  end
end

-- Extends a holder's lease or a waiter's place. A lower weight is a downgrade. A token is that of
-- the task which has the hold at the end of its turn.
local function keep(index, id, arguments, token)
  local entry = get_live(id)
  if not entry or entry.role == DETACHED then
    return report(index, GONE)
  elseif entry.role == WAITING and is_recorded() then
    remove(id, entry)
    return report(index, GONE)
  elseif entry.role == WAITING then
    entry.deadline = math.max(entry.deadline, now + WAITER_LEASE)
    touch(id, entry)
    drop_dead_behind(entry)
  else
    if token > 0 then
      entry.token, entry.reserved = token, 1
    end
    local _, weight, _, is_fixed = unpack_at(SHAPE, ARGV[arguments + 2])
    if weight < entry.weight then
      used, entry.weight = used - entry.weight + weight, weight
    end
    local from = is_fixed == 1 and entry.since or now
    set_holder_deadline(id, entry, math.max(entry.deadline, from + ARGV[arguments]))
  end
  report_entry(index, id, entry)
end

-- For a hold that was granted elsewhere, at `since`.
local function add_holder(index, id, arguments, token, since)
  local wanted_form, weight, limit, is_fixed = unpack_at(SHAPE, ARGV[arguments + 2])
  local lease = tonumber(ARGV[arguments])
  local entry = {
    role = HOLDING, weight = weight, limit = limit, lease = lease, since = since, token = token,
    reserved = 1, previous = NOBODY, following = NOBODY, who = ARGV[arguments + 1],
  }
  form, used, holders, newcomer = wanted_form, used + weight, holders + 1, id
  set_holder_deadline(id, entry, math.max((is_fixed == 1 and since or now) + lease, now + 1))
  report_entry(index, id, entry)
end

-- Removes the holders that stale data shows in the way of a claim. Returns false, and removes
-- nobody, if one of them came after it.
local function displace(wanted_form, weight, limit, token)
  sweep_all()
  local in_the_way = {}
  for id, entry in pairs(entries) do
    if entry and (form ~= wanted_form or entry.role ~= WAITING and entry.weight + weight > limit) then
      -- A record with the claim's own token is of its own run, which has ended since.
      if entry.token > token or id == RECORD and entry.token == token then
        return false
      end
      in_the_way[id] = entry
    end
  end
  for id, entry in pairs(in_the_way) do
    remove(id, entry)
  end
  return true
end

-- Puts a valid hold back, ahead of all waiters. A semaphore may then be over its limit for a while.
local function reclaim(index, id, arguments, token)
  local wanted_form, weight, limit = unpack_at(SHAPE, ARGV[arguments + 2])
  local entry = get_live(id)
  if entry and entry.role ~= WAITING then
    return keep(index, id, arguments, 0)
  elseif entry then
    remove(id, entry)
  end
  local is_foreign = not existed and call('PTTL', key) ~= -2
  local has_room = holders + waiters == 0 or form == wanted_form and (form == SEMAPHORE or used + weight <= limit)
  if is_foreign or form == LATCH_FORM or not has_room and not displace(wanted_form, weight, limit, token) then
    return report(index, BUSY, NEVER)
  end
  add_holder(index, id, arguments, token, now - ARGV[arguments + 3])
  if form == SEMAPHORE and used > limit_for(limit) then
    set_field(OVERDRAWN, pack(OVERDRAFT, limit, now))
  end
end

-- What `install` does, for a key with no TTL.
local function install_entry(index, id, arguments, reserve, token)
  local entry = get_live(id)
  if entry and is_revoked(entry) then
    return report(index, GONE)
  elseif entry then
    remove(id, entry)
  end
  if form == LATCH_FORM or holders + waiters > 0 then
    return report(index, BUSY, NEVER)
  end
  draw_tokens(1)
  mark = math.max(mark, token + reserve - 1)
  add_holder(index, id, arguments, token, now)
  if entry and entry.deadline > get(id).deadline then
    set_holder_deadline(id, get(id), entry.deadline)
  end
end

local function leave(index, id, arguments)
  local entry = get_live(id)
  if not entry then
    return report(index, GONE)
  end
  remove(id, entry)
  if arguments > 0 then
    announcements[#announcements + 1] = ARGV[arguments]
  end
end
