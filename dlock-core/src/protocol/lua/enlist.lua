-- Lists a slot's incarnation in a term's record, unless that term has listed one for the slot.
--
-- KEYS[1]  the record
-- ARGV     the term as its head starts, the slot, and the number of the incarnation
-- Reply    the number that is listed, or nil if the term has ended

local call, key, term, field = redis.call, KEYS[1], ARGV[1], 'slot' .. ARGV[2]

local function after_term(text)
  return text and string.sub(text, 1, #term) == term and string.sub(text, #term + 1)
end

local stored = call('HMGET', key, 'head', field)
local listed = after_term(stored[2])
if not after_term(stored[1]) then
  return nil
elseif not listed then
  listed = ARGV[3]
  -- A full server lets a script write once it has deleted.
  call('HDEL', key, field)
  call('HSET', key, field, term .. listed)
end
return tonumber(listed)
