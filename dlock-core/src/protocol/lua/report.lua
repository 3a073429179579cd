-- What the paths after the thin one share.
--
-- Takes  batch
-- Gives  report, truncate, set_expiry, and the time in `now`

-- An operation's third argument: form, weight, limit, whether the lease is fixed.
local SHAPE = '<c2ddB'
-- Id, token, tokens reserved, deadline.
local PUSH = '<c24ddd'

-- A key is not left to expire by a lease longer than this, once its holder has gone.
local LONG_LEASE = 3600000

reports, pushes = {}, {}
if not now then
  now, micros = clock()
end

-- Operation, outcome, three numbers, and a text after its length.
local function report(index, outcome, first, second, third, text)
  text = text or ''
  reports[#reports + 1] = pack('<HBdddHc0', index, outcome, first or 0, second or 0, third or 0, #text, text)
end

local function truncate(list, length)
  for at = #list, length + 1, -1 do
    list[at] = nil
  end
end

-- Gives a queue's key its TTL. `bare` takes that off instead, and the client has then listed the key.
-- One that has none may have a ticket in it, until a sole holder or a hand-off brings its end nearer.
local function set_expiry(key, expiry, stored_expiry, bare)
  if bare then
    call('PERSIST', key)
  elseif expiry ~= stored_expiry
    and (stored_expiry == 0 or no_ttl == 0 and expiry < stored_expiry or call('PTTL', key) ~= -1) then
    call('PEXPIREAT', key, expiry)
  end
end
