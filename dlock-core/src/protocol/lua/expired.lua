-- Finding what has expired. A large hash is read a page at a time, by one operation after another.
--
-- Takes  store, with a key open
-- Gives  sweep and sweep_all

local function load(fields)
  for at = 1, #fields, 2 do
    local id = fields[at]
    if #id == ID_BYTES and entries[id] == nil then
      entries[id] = read_entry(fields[at + 1])
    end
  end
end

-- Returns the earliest deadline of the holders that have been read, and the expiry that all need.
local function remove_expired()
  local soonest, latest, has_ticket = NEVER, 0, false
  for id, entry in pairs(entries) do
    if entry and has_expired(entry) then
      remove(id, entry)
    elseif entry then
      latest, has_ticket = math.max(latest, kept_until(entry)), has_ticket or entry.role == DETACHED
      soonest = entry.role ~= WAITING and entry.deadline < soonest and entry.deadline or soonest
    end
  end
  -- An end that comes nearer would give the key a TTL.
  changed, bare = true, bare or has_ticket and call('PTTL', key) == -1
  return soonest, latest
end

-- Spacing sweeps by their cost keeps many holders that expire one by one from taking n * n.
local function sweep_again_at(soonest)
  earliest = math.max(soonest, now + math.floor(holders / 50))
end

local function sweep_all()
  load(is_plain and {} or call('HGETALL', key))
  local soonest, latest = remove_expired()
  expiry, progress = latest, nil
  sweep_again_at(soonest)
end

local function sweep()
  if holders + waiters <= PAGE then
    return sweep_all()
  elseif not progress then
    progress = { began = earliest, soonest = NEVER, cursor = '0' }
    local stored = call('HGET', key, SWEEP)
    -- One that began for another deadline has since been finished by a release that knows no pages.
    if stored and unpack_at(SWEEP_PROGRESS, stored) == earliest then
      local _, soonest, cursor_at = unpack_at(SWEEP_PROGRESS, stored)
      progress.soonest, progress.cursor = soonest, sub(stored, cursor_at)
    end
  end
  local page = call('HSCAN', key, progress.cursor, 'COUNT', PAGE)
  load(page[2])
  progress.soonest, progress.cursor = math.min(progress.soonest, (remove_expired())), page[1]
  if progress.cursor == '0' then
    sweep_again_at(progress.soonest)
    progress = nil
    set_field(SWEEP, false)
  end
end
