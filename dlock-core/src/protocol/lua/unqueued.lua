-- Holds that are thin for life: one on Redisson's key, and a quorum's hold on one server.
--
-- Takes  store's `key`, which must not be open
-- Gives  take_foreign, evict_java and install

local function install_thin(id, arguments, token)
  call('HSET', key, STATE, thin_text(id, token, now, ARGV[arguments + 1]))
  call('PEXPIRE', key, ARGV[arguments])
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

-- Java counts any key as held. With a `courtesy`, it gets that many ms to take a free lock first.
local function take_foreign(index, id, arguments, courtesy, token)
  local left, state = call('PTTL', key), call('HGET', key, STATE)
  if left ~= -2 and not is_thin_hold(state, id) then
    report(index, BUSY, left < 0 and NEVER or now + left, state and 1 or 0)
  elseif left == -2 and courtesy > 0 and is_java_waiting(ARGV[arguments + 3]) then
    report(index, BUSY, now + courtesy)
  else
    install_thin(id, arguments, token)
  end
end

local function evict_java(index, arguments)
  if call('HDEL', key, ARGV[arguments + 1]) == 0 then
    return report(index, GONE)
  end
  announcements[#announcements + 1] = ARGV[arguments]
end

-- Records a hold that a majority has granted, with its token, unless another holds this server.
local function install(index, id, arguments, reserve, token)
  local state = call('HGET', key, STATE)
  if state and not is_thin_hold(state, id) and call('HDEL', key, id) == 0 then
    return report(index, BUSY, NEVER)
  end
  draw_tokens(1)
  mark = math.max(mark, token + reserve - 1)
  install_thin(id, arguments, token)
end
