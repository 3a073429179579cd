-- What Redis gives a script, on top of the functions that Rust has put in `redis` and `struct`.
-- Returns the function that runs one.

local run_command = redis.pcall

function redis.call(...)
  local reply = run_command(...)
  if type(reply) == 'table' and reply.err then
    error(reply)
  end
  return reply
end

function redis.error_reply(text)
  return { err = text }
end

function redis.status_reply(text)
  return { ok = text }
end

dofile, loadfile, print = nil, nil, nil
setmetatable(_G, {
  __index = function(_, name)
    error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
  end,
  __newindex = function()
    error('Attempt to modify a readonly table', 2)
  end,
})

return function(script, keys, arguments)
  rawset(_G, 'KEYS', keys)
  rawset(_G, 'ARGV', arguments)
  local ok, result = pcall(script)
  if ok or type(result) == 'table' and result.err then
    return result
  end
  return { err = 'ERR ' .. tostring(result) }
end
