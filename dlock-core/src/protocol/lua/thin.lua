-- The uncontended mutex, in the fewest commands: one field, with the key's TTL as its deadline.

-- Tokens only have to rise per name, so all thin grants of a batch share one.
local thin_stamp
local function thin_state(id, arguments)
  if not thin_stamp then
    reply[3], reply[4] = draw_tokens(thin_wanted)
    thin_stamp = pack(THIN_STAMP, reply[3], now)
  end
  return THIN .. id .. thin_stamp .. ARGV[arguments + 1]
end

-- Runs a key's operations from `index` on while the lock is thin or free. Returns the index of the
-- first that it did not run, and the state if it has read it.
local function run_thin(key, index, last, code, may_be_thin, id, arguments)
  while may_be_thin == 1 do
    if code == LEAVE then
      local state = call('HGET', key, STATE)
      if not state then
        report(index, GONE)
      elseif not is_thin_hold(state, id) then
        return index, state
      else
        if index < last and now <= not_after then
          local next_code, next_may_be_thin, next_id, next_arguments =
            unpack_at(OP, program, first_op + index * OP_BYTES)
          -- Released and taken again: overwrite it. A full server refuses that, but not the DEL.
          if next_code <= WAIT and next_may_be_thin == 1
            and redis.pcall('HSET', key, STATE, thin_state(next_id, next_arguments)) == 0 then
            call('PEXPIRE', key, ARGV[next_arguments])
            return index + 2
          end
        end
        call('DEL', key)
        if arguments > 0 then
          announce(ARGV[arguments])
        end
      end
    elseif code == KEEP then
      local state = call('HGET', key, STATE)
      if not is_thin_hold(state, id) then
        return index, state
      end
      call('PEXPIRE', key, ARGV[arguments])
    elseif code <= WAIT and now <= not_after
      and call('HSETNX', key, STATE, thin_state(id, arguments)) == 1 then
      call('PEXPIRE', key, ARGV[arguments])
    else
      return index
    end
    if index == last then
      return index + 1
    end
    code, may_be_thin, id, arguments = unpack_at(OP, program, first_op + index * OP_BYTES)
    index = index + 1
  end
  return index
end
