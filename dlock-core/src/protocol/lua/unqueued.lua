-- Holds that have no queue: one on another library's key, and a quorum's hold on one server.
--
-- Takes  store's `key` and `is_plain`, and queue's `is_revoked`; the key must not be open
-- Gives  take_foreign, evict_foreign, install and install_plain

-- The others poll a plain lock, by default at most 250 ms apart. So once in each round of the clock,
-- whoever follows a holder of dlock's leaves it free for that long. We poll while they have it.
local ROUND_MS, GAP_MS, POLL_MS = 1250, 260, 25

-- A request that comes late must not undo an extension, so the hold keeps what it has `left`.
local function install_thin(id, arguments, token, left)
  local who = ARGV[arguments + 1]
  if is_plain then
    call('SET', key, plain_text(id, { role = HOLDING, token = token, since = now, who = who }))
  else
    call('HSET', key, STATE, thin_text(id, token, now, who))
  end
  call('PEXPIRE', key, math.max(tonumber(ARGV[arguments]), left))
end

-- Whoever listens on the channel and not on its twin is Java.
local function is_java_waiting(channel)
  for _, count in ipairs(sharded == 1 and { 'NUMSUB', 'SHARDNUMSUB' } or { 'NUMSUB' }) do
    local listeners = call('PUBSUB', count, channel, channel .. ':dlock')
    if listeners[2] > listeners[4] then
      return true
    end
  end
  return false
end

-- How long a free lock is left to the other library. See machine/courtesy.rs.
local function courtesy_due(arguments, courtesy)
  if is_plain then
    return courtesy > now % ROUND_MS and GAP_MS
  end
  return courtesy > 0 and is_java_waiting(ARGV[arguments + 3]) and courtesy
end

-- The other library counts any key as held.
local function take_foreign(index, id, arguments, courtesy, token)
  local left = call('PTTL', key)
  local ours = is_plain and plain_entry(key, call('GET', key)) or not is_plain and call('HGET', key, STATE)
  local wait = left == -2 and courtesy_due(arguments, courtesy)
  if left ~= -2 and ours ~= id and not is_thin_hold(ours, id) then
    wait = left < 0 and NEVER - now or left
    wait = is_plain and not ours and math.min(wait, POLL_MS) or wait
  end
  if wait then
    report(index, BUSY, now + wait, ours and 1 or 0)
  else
    install_thin(id, arguments, token, left)
  end
end

local function evict_foreign(index, arguments)
  local holder, text = ARGV[arguments + 1], is_plain and call('GET', key)
  if text and foreign_label(text) == holder then
    call('DEL', key)
  elseif is_plain or call('HDEL', key, holder) == 0 then
    return report(index, GONE)
  end
  announcements[#announcements + 1] = ARGV[arguments]
end

-- Records a hold that a majority has granted, with its token, unless another holds this server.
local function install(index, id, arguments, reserve, token)
  local state, left = call('HGET', key, STATE), 0
  if is_thin_hold(state, id) then
    left = call('PTTL', key)
  elseif state then
    local text = call('HGET', key, id)
    if not text then
      return report(index, BUSY, NEVER)
    end
    local entry = read_entry(text)
    -- A renewal finds a revoked hold gone, and must not undo the forced unlock by putting it back.
    if is_revoked(entry) and not has_expired(entry) then
      return report(index, GONE)
    end
    left = entry.deadline - now
    call('HDEL', key, id)
  end
  draw_tokens(1)
  mark = math.max(mark, token + reserve - 1)
  install_thin(id, arguments, token, left)
end

local function install_plain(index, id, arguments, token)
  local holder, entry = plain_entry(key, call('GET', key))
  if holder == id and is_revoked(entry) then
    return report(index, GONE)
  end
  take_foreign(index, id, arguments, 0, token)
end
