-- For tests only: goes before a script, and gives it the time in ms that ends ARGV.

local redis = (function(real, now)
  local function real_ms()
    local time = real.call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
  end

  local function expiry_of(key)
    local at = real.pcall('PEXPIRETIME', key)
    -- Redis 6.2 lacks that command. Its PTTL is as good if the clock did not tick meanwhile.
    while type(at) ~= 'number' do
      local before, left = real_ms(), real.call('PTTL', key)
      at = left < 0 and left or before == real_ms() and before + left
    end
    return at
  end

  local function on_our_clock(run)
    return function(name, ...)
      local key, ms = ...
      if name == 'TIME' then
        return { string.format('%d', math.floor(now / 1000)), string.format('%d', now % 1000 * 1000) }
      elseif name == 'PTTL' then
        local at = expiry_of(key)
        return at < 0 and at or at - now
      elseif name == 'PEXPIRE' or name == 'PEXPIREAT' then
        local at = name == 'PEXPIRE' and now + ms or tonumber(ms)
        return run('PEXPIREAT', key, string.format('%d', at > now and at or 1))
      end
      return run(name, ...)
    end
  end

  return { call = on_our_clock(real.call), pcall = on_our_clock(real.pcall), error_reply = real.error_reply }
end)(redis, tonumber(table.remove(ARGV)))
