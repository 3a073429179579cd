-- What the paths after the thin one tell their caller and other clients.

local TRY, WAIT, RESUME, PLANT, PASS_GATE, KEEP, LEAVE, DETACH, PEEK, EVICT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local GRANTED, QUEUED, BUSY, GONE, LATE, WRONG_KIND, FAILED = 1, 2, 3, 4, 5, 6, 7
-- Operation, outcome, three numbers, and a text after its length.
local REPORT = '<HBdddHc0'

report_list, outbox = {}, {}

local function report(index, outcome, first, second, third, text)
  text = text or ''
  report_list[#report_list + 1] = pack(REPORT, index, outcome, first or 0, second or 0, third or 0, #text, text)
end

-- Tells a waiter's client, and no other, of its grant.
local function wake(id, token, reserved, deadline)
  outbox[#outbox + 1] = { sharded == 1 and 'SPUBLISH' or 'PUBLISH', ARGV[2] .. sub(id, 1, CLIENT_ID_BYTES),
    pack('<c24ddd', id, token, reserved, deadline) }
end
