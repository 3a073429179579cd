-- The value of a plain lock, which is a string whose TTL is its holder's deadline. Other libraries
-- read it as text, so it is that.
--
-- Takes  format
-- Gives  plain_text, plain_entry and foreign_label

local function to_hex(bytes)
  return string.format(string.rep('%02x', #bytes), string.byte(bytes, 1, -1))
end

local function plain_text(id, entry)
  local role = entry.role == DETACHED and entry.reserved == REVOKED and 'r' or entry.role
  return string.format('dlock1 %s %s%s %d %d %d ', role, sub(id, 1, CLIENT_ID_BYTES),
    to_hex(sub(id, CLIENT_ID_BYTES + 1)), entry.token, entry.since, entry.wrote or 0) .. entry.who
end

-- Returns the id and the entry of the holder, if that is dlock's.
local function plain_entry(key, text)
  local role, id, token, since, wrote, who = string.match(text or '', '^dlock1 (.) (%x+) (%d+) (%d+) (%d+) (.*)')
  if not id or #id ~= 2 * CLIENT_ID_BYTES then
    return
  end
  local number = string.gsub(sub(id, CLIENT_ID_BYTES + 1), '..', function(digits)
    return string.char(tonumber(digits, 16))
  end)
  local left = call('PTTL', key)
  -- The clock is read second, so that a stall between the two cannot shorten the hold.
  return sub(id, 1, CLIENT_ID_BYTES) .. number, {
    role = role == 'r' and DETACHED or role, reserved = role == 'r' and REVOKED or role == DETACHED and TICKET or 1,
    weight = 1, limit = 1, lease = left, deadline = clock() + left, since = since + 0,
    token = token + 0, previous = NOBODY, following = NOBODY, wrote = wrote + 0, who = who,
  }
end

-- What tells another library's holder from the next.
local function foreign_label(text)
  text = sub(text, 1, 64)
  return string.find(text, '[^ -~]') and to_hex(text) or text
end
