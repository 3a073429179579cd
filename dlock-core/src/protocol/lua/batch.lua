-- The lock script: runs a batch of operations. This part holds what all of them share.
--
-- KEYS     the locks; then the token mark, unless the batch may not grant
-- ARGV[1]  a header, then the operations, grouped by key in the order of KEYS
-- ARGV[2]  the start of every client's wake-up channel
-- ARGV[3+] arguments that operations point to: lease, who, shape and one of the operation's own
-- Reply    one string: nonce, time in ms, the token and reservation that thin grants share; then a
--          report for each outcome that is not plain success
--
-- Lua builds every function anew on every call, and that costs more than the commands do. So the
-- common cases run in `thin.lua` with almost none, and the rest is only built if it is needed.

local program = ARGV[1]
-- Nonce, not after, operations, index of the mark, tokens for thin grants, 0 or a flag each:
-- must write, sharded channels.
local nonce, not_after, total, mark_index, thin_wanted, must_write, sharded, first_op =
  unpack_at('<ddHHHBB', program)
-- Code, shortcut, entry id, index of its arguments, index of the group's last
-- operation, and two numbers: tokens to reserve or ms of courtesy, and a token or a duration.
local OP, OP_BYTES = '<BBc24HHHd', 40

local now, micros = clock()
local mark_key, mark = KEYS[mark_index], nil
-- Reports, and the messages to send once all is stored. The thin path has neither.
local report_list, outbox

-- Returns the first of some fresh tokens, and how many. The mark stays within a millisecond of the
-- clock, so that the clock alone can carry on if the mark is lost.
local function draw_tokens(wanted)
  mark = mark or tonumber(call('GET', mark_key)) or 0
  local token = mark < micros and micros or mark + 1
  local room = micros + 1000 - token
  local reserved = wanted <= room and wanted or room > 0 and room or 1
  mark = token + reserved - 1
  return token, reserved
end
