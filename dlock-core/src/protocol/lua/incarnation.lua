-- Behind a proxy that shards: names the data of one slot, anew whenever that may have been lost.
--
-- KEYS[1]  the slot's incarnation
-- Reply    its number, and the shard's run_id and master_replid2, each empty if it shows none

local call, key = redis.call, KEYS[1]

-- The proxy answers a client's INFO itself, but a script gets that of the shard that runs it.
local function id_in(section, field)
  local info = redis.pcall('INFO', section)
  local id = type(info) == 'string' and string.match(info, '\n' .. field .. ':(%x+)')
  return id and string.find(id, '[^0]') and id or ''
end

local run, followed = id_in('server', 'run_id'), id_in('replication', 'master_replid2')
local stored = call('HMGET', key, 'number', 'run', 'followed')
local number = tonumber(stored[1])
-- Redis forgets what it followed when it frees its backlog.
if not number or run ~= '' and run ~= stored[2] or followed ~= '' and followed ~= stored[3] then
  local time = call('TIME')
  number = time[1] * 1000000 + time[2]
  -- A full server lets a script write once it has deleted.
  call('HDEL', key, 'number')
  call('HSET', key, 'number', string.format('%d', number), 'run', run, 'followed', followed)
end
return { number, run, followed }
