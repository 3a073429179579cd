-- The lock script: runs a batch of operations.
--
-- KEYS     the locks; then the token mark, unless the batch may not grant
-- ARGV[1]  a header, then the operations, grouped by key in the order of KEYS
-- ARGV[2]  the start of every client's wake-up channel
-- ARGV[3+] arguments that operations point to: lease, who, shape and one of the operation's own
-- Reply    one string, with a report for each outcome that is not plain success
--
-- Lua builds every function anew on every call, and that costs more than the commands do. So the
-- common cases run first, with almost none, and each later path is only built if it is needed.

--include format
--include batch
--include shortcut codes
--include thin

if deferred then
  --include report
  local is_done = true
  do
    --include operation codes
    --include report codes
    --include handoff
  end

  if not is_done then
    -- In a function of its own, where Lua finds the names above without a search. It may use 60
    -- of them, so it has its own codes.
    local function run_general_path()
      --include operation codes
      --include report codes
      --include entry
      --include ending
      --include plain
      --include store
      --include expired
      --include queue
      --include control
      --include unqueued
      --include general
    end
    run_general_path()
  end
end

--include finish
