-- The lock script's main loop. Each key fails alone.

local run_general
local index = 1

local function run_key(key, last, code, may_be_thin, id, arguments)
  local state
  index, state = run_thin(key, index, last, code, may_be_thin, id, arguments)
  if index <= last then
    -- Lua builds every function anew on every call, so the rest is only built when it is needed.
    run_general = run_general or load_general()
    run_general(key, index, last, state)
  end
end

local key_index = 0
while index <= total do
  local code, may_be_thin, id, arguments, last = unpack_at(OP, program, first_op + (index - 1) * OP_BYTES)
  local posted = outbox_length
  key_index = key_index + 1
  local ok, fault = pcall(run_key, KEYS[key_index], last, code, may_be_thin, id, arguments)
  if not ok then
    outbox_length = posted
    for failed = index, last do
      report(failed, FAILED, type(fault) == 'table' and fault.err or tostring(fault))
    end
  end
  index = last + 1
end

if must_write == 1 and mark_key and not mark then
  draw_tokens(1)
end
if mark then
  -- A full server refuses this only if the script has written, and so granted, nothing.
  local stored = redis.pcall('SET', mark_key, string.format('%d', mark))
  if stored.err and not string.find(stored.err, 'OOM', 1, true) then
    return stored
  end
end
-- A message that cannot be sent is made up for by the waiter's next refresh.
for at = 1, outbox_length, 3 do
  redis.pcall(outbox[at], outbox[at + 1], outbox[at + 2])
end
return reply
