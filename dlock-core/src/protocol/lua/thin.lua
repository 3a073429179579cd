-- The uncontended mutex, in the fewest commands: one field, with the key's TTL as its deadline.
-- The client marks the groups that may take a shortcut. One that meets anything unexpected, an
-- error included, has changed nothing and is deferred to the next path.
--
-- With no TTL it is written as a queue of one, which every release can read. The id that follows its
-- header marks it as untouched since, and the other paths drop that.
--
-- Takes  batch
-- Gives  `deferred`, the groups that are left to do, and the token that thin grants share

local find, keys, arguments_at = string.find, KEYS, ARGV
-- Key, first and last operation, and the state if it has been read, for each deferred group.
local deferred
-- Tokens only have to rise per name, so all thin grants of a batch share one.
local thin_token, thin_reserved, shared_stamp = 0, 0, nil

-- With no TTL, the header and the entry that grants with the same arguments share.
local bare_arguments, bare_header, bare_entry
local id_at = no_ttl == 1 and HEADER_BYTES + 1 or 3

-- A renewal or an install that comes late must not undo an extension.
local function ttl_of_at_least(key, lease)
  local left = call('PTTL', key)
  return left > lease + 0 and left or lease
end

local op_index, key_index = 1, 1
while op_index <= total do
  local _, shortcut, id, arguments, last, reserve, token =
    unpack_at(OP, program, first_op + (op_index - 1) * OP_BYTES)
  local key, state, has_run = keys[key_index], false, false
  if shortcut > TAKE then
    state = try('HGET', key, STATE)
    if not state or state.err then
      shortcut, state = NO_SHORTCUT, false
    elseif find(state, id, id_at, true) ~= id_at then
      shortcut = NO_SHORTCUT
    end
  end
  if (shortcut < FREE or no_ttl == 1) and not now then
    now, micros = clock()
  end
  if no_ttl == 1 and shortcut > TAKE and unpack_at('<d', state, EARLIEST_AT) <= now then
    shortcut = NO_SHORTCUT
  end

  if shortcut == RENEW then
    has_run = call('PEXPIRE', key, ttl_of_at_least(key, arguments_at[arguments]))
  elseif shortcut == FREE then
    has_run = call('DEL', key)
    if arguments > 0 then
      try('PUBLISH', arguments_at[arguments], '0')
    end
  elseif shortcut > NO_SHORTCUT and now <= not_after then
    if shortcut == SWAP then
      _, _, id, arguments = unpack_at(OP, program, first_op + (last - 1) * OP_BYTES)
    end
    if not shared_stamp then
      thin_token, thin_reserved = draw_tokens(thin_wanted)
      shared_stamp = pack(THIN_STAMP, thin_token, now)
    end
    local stamp = shared_stamp
    if shortcut == OVERWRITE then
      stamp, mark = pack(THIN_STAMP, token, now), math.max(mark, token + reserve - 1)
    end
    if no_ttl == 0 then
      local taken = THIN .. id .. stamp .. arguments_at[arguments + 1]
      if shortcut > TAKE and try('HSET', key, STATE, taken) == 0
        or shortcut == TAKE and try('HSETNX', key, STATE, taken) == 1 then
        local lease = arguments_at[arguments]
        has_run = call('PEXPIRE', key, shortcut == OVERWRITE and ttl_of_at_least(key, lease) or lease)
      end
    elseif shortcut > TAKE and call('DEL', key) or try('PTTL', key) == -2 then
      if bare_arguments ~= arguments then
        local lease = arguments_at[arguments] + 0
        local deadline = now + lease
        bare_header = pack(HEADER, MUTEX, 1, 1, 0, deadline, deadline + -deadline % EXPIRY_STEP, NOBODY, NOBODY)
        bare_entry = pack(ENTRY, HOLDING, 1, 1, lease, deadline, now, thin_token, thin_reserved, NOBODY, NOBODY)
          .. arguments_at[arguments + 1]
        bare_arguments = arguments
      end
      has_run = try('HSET', key, STATE, bare_header .. id, id, bare_entry) == 2
    end
  end

  if not has_run and deferred then
    local at = #deferred
    deferred[at + 1], deferred[at + 2], deferred[at + 3], deferred[at + 4] = key, op_index, last, state
  elseif not has_run then
    deferred = { key, op_index, last, state }
  end
  op_index, key_index = last + 1, key_index + 1
end
