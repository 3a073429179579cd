-- The stored format, version 1, which every script shares. See docs/protocol.md.

local call, pack, unpack_at, sub = redis.call, struct.pack, struct.unpack, string.sub

-- The hash's one permanent field. Its value starts with the version and a letter for its form.
local STATE = 'dlock'
-- A mutex with one holder and no waiter. The key's TTL is the holder's deadline.
local THIN = '1T'
-- The forms that have a header and entries.
local MUTEX, RWLOCK, SEMAPHORE = '1M', '1R', '1S'
-- After THIN and the id: token, granted at. Who holds it follows.
local THIN_STAMP = '<dd'
-- Form, weight in use, holders, waiters, earliest deadline, key expiry, first and last waiter.
local HEADER, HEADER_BYTES, EARLIEST_AT = '<c2dddddc24c24', 90, 27
-- Role, weight, limit, lease, deadline, since, token, tokens reserved, previous and next waiter.
-- Who it is follows.
local ENTRY, DEADLINE_AT, FOLLOWING_AT = '<c1dddddddc24c24', 26, 82
local WAITING, HOLDING, DETACHED = 'w', 'h', 'd'
local ID_BYTES, CLIENT_ID_BYTES = 24, 16
local WAITER_LEASE, NEVER = 3500, 2 ^ 52
-- Waiters keep their order through a stall of this long. One that has this much of its lease left
-- has missed a refresh, and after a stall all have this long to come back.
local LONGEST_STALL, SILENT_BELOW, STALL_GRACE = 10000, 1000, 900
-- A key's expiry is rounded up to this, so that most operations need not move it.
local EXPIRY_STEP = 1000
local NOBODY = '........................'
-- The field for a holder's latest fenced write: this and its id, or this alone in a mutex.
local LAST_WRITE = 'wrote'
-- In place of the tokens reserved, what a detached hold is. Release 0.1 marked neither.
local TICKET, REVOKED = 65536, 0
-- The entries that are nobody's: the record of a `once`, and a semaphore's limit.
local RECORD, LIMIT = 'once record.............', 'limit...................'
-- The field for the result of a `once`.
local RESULT = 'result'
-- The most entries that one operation reads or serves, so that no script runs for long.
local PAGE = 250
-- Form, count, id of the call that set it.
local LATCH, LATCH_FORM = '<c2dc24', '1C'
-- The field that says when a latch runs out.
local LATCH_END = 'until'

local function clock()
  local time = call('TIME')
  local micros = time[1] * 1000000 + time[2]
  return (micros - micros % 1000) / 1000, micros
end
