-- What all paths of the lock script share.
--
-- Takes  format
-- Gives  the call's header, the time, the lists of what is to be said, and draw_tokens

local program, try = ARGV[1], redis.pcall
-- Nonce, not after, operations, index of the mark, tokens for thin grants, 0 or a flag each:
-- must write, sharded channels, keys with no TTL.
local nonce, not_after, total, mark_index, thin_wanted, must_write, sharded, no_ttl, first_op =
  unpack_at('<ddHHHBBB', program)
-- Code, shortcut, entry id, index of its arguments, index of the group's last
-- operation, and two numbers: tokens to reserve, ms of courtesy, or 1 if a detach takes the TTL off;
-- and a token or a duration.
local OP, OP_BYTES = '<BBc24HHHd', 40
-- Nonce, time in ms, and the token and reservation that thin grants share. Then the reports.
local REPLY = '<ddddc0'
-- Many more arguments than this in one command can overflow Lua's stack.
local CALL_ARGUMENTS = 1000

-- Thin releases and renewals do without the clock, so it is read on demand.
local now, micros
local mark_key, mark, stored_mark = KEYS[mark_index], nil, nil
-- What the paths after the thin one have to say: to the caller, to waiters whose turn has come,
-- and on the channels of locks that have no queue.
local reports, pushes, announcements

-- Returns the first of some fresh tokens, and how many. The mark stays within a millisecond of the
-- clock, so that the clock alone can carry on if the mark is lost.
local function draw_tokens(wanted)
  if not mark then
    -- The clock is nearly always past the mark, and then this one command is all it takes.
    stored_mark = micros + wanted - 1
    local found = try('SET', mark_key, string.format('%d', stored_mark), 'GET')
    if found and found.err then
      found, stored_mark = call('GET', mark_key), nil
    end
    mark = tonumber(found) or 0
    if stored_mark and mark > stored_mark then
      -- Put back at once, since an error could end the script before the mark is stored.
      call('SET', mark_key, found)
      stored_mark = mark
    end
  end
  local token = mark < micros and micros or mark + 1
  local room = micros + 1000 - token
  local reserved = wanted <= room and wanted or room > 0 and room or 1
  mark = token + reserved - 1
  return token, reserved
end
