-- The lock script: runs a batch of operations. This part holds what all of them share.
--
-- KEYS     the locks; then the token mark, unless the batch may not grant
-- ARGV[1]  a header, then the operations, grouped by key in the order of KEYS
-- ARGV[2]  the start of every client's wake-up channel
-- ARGV[3+] arguments that operations point to: lease, who, shape and one of the operation's own
-- Reply    nonce, time in ms, the token and reservation that thin grants share; then five values
--          (operation, outcome, three details) for each outcome that is not plain success

local program = ARGV[1]
-- Nonce, not after, operations, index of the mark, tokens for thin grants, 0 or a flag each:
-- must write, sharded channels.
local nonce, not_after, total, mark_index, thin_wanted, must_write, sharded, first_op =
  unpack_at('<ddHHHBB', program)
-- Code, 1 if the lock may be thin, entry id, index of its arguments, index of the group's last
-- operation, and two numbers: tokens to reserve or ms of courtesy, and a token or a duration.
local OP, OP_BYTES = '<BBc24HHHd', 40
local TRY, WAIT, RESUME, PLANT, PASS_GATE, KEEP, LEAVE, DETACH, PEEK, EVICT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local GRANTED, QUEUED, BUSY, GONE, LATE, WRONG_KIND, FAILED = 1, 2, 3, 4, 5, 6, 7

local now, micros = clock()
local reply, reply_length = { nonce, now, 0, 0 }, 4
local mark_key, mark = KEYS[mark_index], nil
-- Channels and messages, sent once everything is stored.
local outbox, outbox_length = nil, 0

local function report(index, outcome, first, second, third)
  local at = reply_length
  reply[at + 1], reply[at + 2] = index, outcome
  reply[at + 3], reply[at + 4], reply[at + 5] = first or 0, second or 0, third or 0
  reply_length = at + 5
end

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

local function post(command, channel, message)
  outbox = outbox or {}
  outbox[outbox_length + 1], outbox[outbox_length + 2] = command, channel
  outbox[outbox_length + 3] = message
  outbox_length = outbox_length + 3
end

-- Tells waiters that have no place in a queue that the lock is free, in Redisson's words.
local function announce(channel)
  post('PUBLISH', channel, '0')
  if sharded == 1 then
    post('SPUBLISH', channel, '0')
  end
end
