-- Reading the state, and reading and writing the entry of one holder or waiter.
--
-- Takes  format
-- Gives  is_thin_hold, form_of, and entries to and from text

local function is_thin_hold(state, id)
  return state and sub(state, 1, 2 + ID_BYTES) == THIN .. id
end

-- Returns the state's form, with a thin mutex reported as a mutex.
local function form_of(state)
  if sub(state, 1, 1) ~= '1' then
    error('NEWER_FORMAT', 0)
  end
  local form = sub(state, 1, 2)
  return form == THIN and MUTEX or form
end

local function read_entry(text)
  local role, weight, limit, lease, deadline, since, token, reserved, previous, following, who_at =
    unpack_at(ENTRY, text)
  return {
    role = role, weight = weight, limit = limit, lease = lease, deadline = deadline, since = since,
    token = token, reserved = reserved, previous = previous, following = following,
    who = sub(text, who_at),
  }
end

local function entry_text(entry)
  return pack(ENTRY, entry.role, entry.weight, entry.limit, entry.lease, entry.deadline,
    entry.since, entry.token, entry.reserved, entry.previous, entry.following) .. entry.who
end

local function thin_text(id, token, since, who)
  return THIN .. id .. pack(THIN_STAMP, token, since) .. who
end

-- Returns the id and the entry of a thin mutex's holder.
local function thin_entry(key, state)
  local token, since, who_at = unpack_at(THIN_STAMP, state, 3 + ID_BYTES)
  local left = call('PTTL', key)
  -- The clock is read second, so that a stall between the two cannot shorten the hold.
  local deadline = clock() + left
  return sub(state, 3, 2 + ID_BYTES), {
    role = HOLDING, weight = 1, limit = 1, lease = left, deadline = deadline, since = since,
    token = token, reserved = 1, previous = NOBODY, following = NOBODY, who = sub(state, who_at),
  }
end
