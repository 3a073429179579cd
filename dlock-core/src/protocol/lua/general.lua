-- The general path: any operations on a key in any state. Each key fails alone.
--
-- Takes  `deferred`, queue, control, unqueued
-- Gives  reports, pushes and announcements

local function run_key(lock_key, from, last, state)
  local is_open = false
  key = lock_key
  for index = from, last do
    local code, shortcut, id, arguments, _, reserve, amount =
      unpack_at(OP, program, first_op + (index - 1) * OP_BYTES)
    is_plain = shortcut == PLAIN_KEY
    if code <= RECLAIM and now > not_after then
      report(index, LATE)
    elseif code == INSTALL and no_ttl == 0 or code == TAKE_FOREIGN or code == EVICT then
      if is_open then
        save()
      end
      is_open, state = false, nil
      if code == INSTALL and not is_plain then
        install(index, id, arguments, reserve, amount)
      elseif code == EVICT then
        evict_foreign(index, arguments)
      elseif code == INSTALL then
        install_plain(index, id, arguments, amount)
      else
        take_foreign(index, id, arguments, reserve, amount)
      end
    else
      if not is_open then
        open(lock_key, state)
        is_open = true
        -- A single attempt must not find a free lock busy for the sake of waiters that may be dead.
        if code ~= TRY and code ~= PEEK then
          notice_stall()
        end
        if earliest <= now then
          sweep()
        end
        promote()
      end
      bare = bare or no_ttl == 1 and code <= KEEP or code == DETACH and reserve == 1
      if code <= WAIT then
        acquire(index, code, id, arguments, reserve)
      elseif code == LEAVE then
        leave(index, id, arguments)
      elseif code == KEEP then
        keep(index, id, arguments, amount)
      elseif code == RECLAIM then
        reclaim(index, id, arguments, amount)
      elseif code == INSTALL then
        install_entry(index, id, arguments, reserve, amount)
      elseif code == DETACH then
        detach(index, id, amount)
      elseif code == RESUME then
        resume(index, id, arguments, amount)
      elseif code == REVOKE then
        revoke(index, id, arguments)
      elseif code == RECORD_RUN then
        record(index, id, arguments, reserve, amount)
      elseif code == SET_LIMIT then
        set_limit(index, reserve, amount)
      elseif code == PEEK then
        peek(index, arguments)
      end
      promote()
      if may_expire_sooner and holders > 0 and holders + waiters <= PAGE then
        may_expire_sooner = false
        sweep_all()
      end
      -- The old primary follows a stale replica, and says that a hold is gone or a lock is busy. A
      -- replica refuses any write, so this keeps that from being believed.
      local written = not changed and code ~= PEEK and try('HDEL', key, NOBODY)
      if type(written) == 'table' and not string.find(written.err, 'WRONGTYPE') then
        error(written)
      end
    end
  end
  if is_open then
    save()
  end
end

announcements = {}
for at = 1, #deferred, 4 do
  local from, last, pushed, ok, fault = deferred[at + 1], deferred[at + 2], #pushes, true, nil
  if deferred[at] then
    ok, fault = pcall(run_key, deferred[at], from, last, deferred[at + 3] or nil)
  end
  if not ok then
    truncate(pushes, pushed)
    for index = from, last do
      report(index, FAILED, 0, 0, 0, sub(type(fault) == 'table' and fault.err or tostring(fault), 1, 1000))
    end
  end
end
