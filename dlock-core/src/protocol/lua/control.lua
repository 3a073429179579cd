-- Operations that change who has a lock, or on what conditions, with no wait in its queue.
--
-- Takes  queue, with a key open
-- Gives  detach, resume, revoke, record and set_limit

local function detached_entry(weight, limit, token, who)
  return {
    role = DETACHED, weight = weight, limit = limit, lease = 0, since = now, token = token,
    reserved = 1, previous = NOBODY, following = NOBODY, who = who,
  }
end

local function detach(index, id, duration)
  local entry = get_live(id)
  if not entry or entry.role == WAITING or is_revoked(entry) then
    return report(index, GONE)
  end
  local deadline = entry.role == HOLDING and now + duration or entry.deadline
  entry.role, entry.reserved = DETACHED, TICKET
  set_holder_deadline(id, entry, deadline)
end

-- B resumes a ticket, the server goes back to a snapshot, and B claims its permit beside that ticket.
-- Nothing shows which ticket is the stale one, so none from before counts while they do not all fit.
local function may_be_revived(entry)
  local stored = form == SEMAPHORE and (other_fields[OVERDRAWN] or call('HGET', key, OVERDRAWN))
  if stored then
    local limit, claimed_at = unpack_at(OVERDRAFT, stored)
    return entry.since < claimed_at and used > limit_for(limit)
  end
end

-- Moves a detached hold to a new id, which is what makes its ticket good only once.
local function resume(index, id, arguments, token)
  local detached_id = ARGV[arguments + 3]
  local entry = get_live(detached_id)
  if not entry or entry.role ~= DETACHED or is_revoked(entry) or may_be_revived(entry) then
    return keep(index, id, arguments, 0)
  end
  touch(detached_id, false)
  review_expiry(entry)
  entry.wrote = nil
  local label = string.match(entry.who, '^%S* %S* (.*)') or ''
  entry.role, entry.token, entry.reserved, entry.who = HOLDING, token, 1, ARGV[arguments + 1] .. label
  set_holder_deadline(id, entry, now + ARGV[arguments])
  report_entry(index, id, entry)
end

-- A revoked hold keeps others out until its holder leaves or its deadline comes. It is stored as
-- detached, which no release can renew. A ticket or a record has no holder, and goes at once.
local function revoke(index, id, arguments)
  local entry = get_live(id)
  if not entry or entry.role == WAITING then
    return report(index, GONE)
  elseif entry.role == DETACHED and not is_revoked(entry) then
    return remove(id, entry)
  end
  entry.role, entry.reserved = DETACHED, REVOKED
  touch(id, entry)
  try('PUBLISH', ARGV[arguments], id)
end

-- Remembers a run of a `once`. Its runner may have lost the hold, as long as nobody has it since.
local function record(index, id, arguments, keeps_hold, token)
  local runner, earlier = get_live(id), get_live(RECORD)
  local others = holders - (runner and 1 or 0) - (earlier and 1 or 0)
  if others > 0 or form and form ~= MUTEX or earlier and earlier.token > token then
    return report(index, GONE)
  end
  if runner and keeps_hold == 0 then
    remove(id, runner)
  end
  if earlier then
    remove(RECORD, earlier)
  end
  while head ~= NOBODY do
    send_away(head, get(head))
  end
  local result = ARGV[arguments + 3]
  form, used, holders, has_record, bare = MUTEX, used + 1, holders + 1, true, true
  set_holder_deadline(RECORD, detached_entry(1, 1, token, ARGV[arguments + 1]), now + ARGV[arguments])
  set_field(RESULT, result ~= '' and result)
end

-- The limit is a holder that weighs nothing, so that the key stays when the last permit returns.
local function set_limit(index, is_set, limit)
  if not take_form(index, SEMAPHORE) then
    return
  end
  local earlier = get(LIMIT)
  if earlier then
    remove(LIMIT, earlier)
  end
  if is_set == 1 then
    holders, bare = holders + 1, true
    -- It has a process id of 0 and no host.
    set_holder_deadline(LIMIT, detached_entry(0, limit, 0, '0  '), NEVER)
  end
end
