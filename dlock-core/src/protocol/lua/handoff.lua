-- A queue in its steady state: some holders leave, and then some newcomers arrive. The general path
-- takes half as long again for the same, and all who wait are held up by that.
--
-- Takes  `deferred`, report
-- Gives  `is_done`; in `deferred`, the key of each group that it has run becomes false

-- Returns true if it has done the operations. In any other case it has written nothing.
local function hand_off(key, from, last, state)
  local form, used, holders, waiters, earliest, stored_expiry, head, tail = nil, 0, 0, 0, NEVER, 0, NOBODY, NOBODY
  state = state or call('HGET', key, STATE)
  if state then
    form = sub(state, 1, 2)
    if form ~= MUTEX and form ~= RWLOCK and form ~= SEMAPHORE or find(state, RECORD, HEADER_BYTES, true) then
      return
    end
    form, used, holders, waiters, earliest, stored_expiry, head, tail = unpack_at(HEADER, state)
  end
  if earliest <= now then
    return
  end
  local ids, seen, leavers = { head, tail, NOBODY, NOBODY }, {}, 0
  for index = from, last do
    local code, _, id, arguments = unpack_at(OP, program, first_op + (index - 1) * OP_BYTES)
    if seen[id] then
      return
    elseif code == LEAVE and arguments == 0 and index == from + leavers then
      leavers = leavers + 1
    elseif code > WAIT then
      return
    end
    ids[index - from + 3], seen[id] = id, true
  end
  local limit_at = last - from + 4
  ids[limit_at] = LIMIT
  local texts = state and call('HMGET', key, unpack(ids, 1, form == SEMAPHORE and limit_at or limit_at - 1)) or {}
  local stored_limit = texts[limit_at] and select(3, unpack_at(ENTRY, texts[limit_at]))
  if waiters > 0 and select(5, unpack_at(ENTRY, texts[2])) <= now + SILENT_BELOW then
    return
  end
  local gone, gone_length, writes, length = { NOBODY, NOBODY }, 0, { STATE, '', '', '', '', '', '', '' }, 2

  for at = 3, leavers + 2 do
    if not texts[at] then
      return
    end
    local role, weight, _, _, deadline = unpack_at(ENTRY, texts[at])
    if role ~= HOLDING or deadline <= now or holders > 1 and deadline > now + LONG_LEASE then
      return
    end
    used, holders, gone_length = used - weight, holders - 1, gone_length + 1
    gone[gone_length] = ids[at]
    if form ~= MUTEX or weight < 1 then
      gone_length = gone_length + 1
      gone[gone_length] = LAST_WRITE .. ids[at]
    end
  end
  local expiry = stored_expiry
  if holders == 0 then
    earliest, expiry = NEVER, 0
  end

  local text = texts[1]
  while waiters > 0 and not (form == MUTEX and used >= 1) do
    text = text or call('HGET', key, head)
    local _, weight, limit, lease, deadline, _, _, wanted, _, following, who_at = unpack_at(ENTRY, text)
    if deadline <= now + SILENT_BELOW or length > 2 * PAGE then
      return
    elseif used + weight > (stored_limit or limit) then
      break
    end
    local token, reserved = draw_tokens(wanted)
    deadline = deadline < now + lease and deadline or now + lease
    writes[length + 1], writes[length + 2] = head,
      pack(ENTRY, HOLDING, weight, limit, lease, deadline, now, token, reserved, NOBODY, NOBODY) .. sub(text, who_at)
    pushes[#pushes + 1] = pack(PUSH, head, token, reserved, deadline)
    earliest, expiry = deadline < earliest and deadline or earliest, deadline > expiry and deadline or expiry
    used, holders, waiters, head, length, text = used + weight, holders + 1, waiters - 1, following, length + 2, nil
  end

  if waiters == 0 then
    tail = NOBODY
  elseif from + leavers <= last then
    -- An entry ends with the next waiter's id, and then who it is.
    writes[length + 1], writes[length + 2] =
      tail, sub(texts[2], 1, FOLLOWING_AT - 1) .. ids[leavers + 3] .. sub(texts[2], FOLLOWING_AT + ID_BYTES)
    length = length + 2
  end
  for index = from + leavers, last do
    local code, _, id, arguments, _, wanted = unpack_at(OP, program, first_op + (index - 1) * OP_BYTES)
    local wanted_form, weight, limit = unpack_at(SHAPE, ARGV[arguments + 2])
    local lease, at = ARGV[arguments] + 0, index - from + 3
    local is_free = waiters == 0 and used + weight <= (stored_limit or limit)
    form = form or wanted_form
    -- A mutex that is free becomes thin again on the general path.
    if texts[at] or form ~= wanted_form or is_free and form == MUTEX or not is_free and code == TRY
      or stored_limit and weight > stored_limit then
      return
    elseif is_free then
      local deadline, token, reserved = now + lease, draw_tokens(wanted)
      text = pack(ENTRY, HOLDING, weight, limit, lease, deadline, now, token, reserved, NOBODY, NOBODY)
      earliest, expiry = deadline < earliest and deadline or earliest, deadline > expiry and deadline or expiry
      used, holders = used + weight, holders + 1
      report(index, GRANTED, deadline, token, reserved)
    else
      local following = index < last and ids[at + 1] or NOBODY
      text = pack(ENTRY, WAITING, weight, limit, lease, now + WAITER_LEASE, now, 0, wanted, tail, following)
      report(index, QUEUED, waiters == 0 and earliest or NEVER, waiters + 1)
      head, tail, waiters = waiters == 0 and id or head, id, waiters + 1
    end
    writes[length + 1], writes[length + 2], length = id, text .. ARGV[arguments + 1], length + 2
  end

  if holders + waiters == 0 then
    return call('DEL', key)
  elseif waiters > 0 and expiry < now + WAITER_LEASE + LONGEST_STALL then
    expiry = now + WAITER_LEASE + LONGEST_STALL
  end
  expiry = expiry + -expiry % EXPIRY_STEP
  writes[2] = pack(HEADER, form, used, holders, waiters, earliest, expiry, head, tail)
  if gone_length > 0 then
    call('HDEL', key, unpack(gone, 1, gone_length))
  end
  call('HSET', key, unpack(writes, 1, length))
  if expiry ~= stored_expiry then
    set_expiry(key, expiry, stored_expiry, no_ttl == 1 and from + leavers <= last)
  end
  return true
end

-- The refresh of a mutex's only waiter, while nothing else is due. Thousands may come each second.
local function refresh(key, index, state)
  local _, _, id = unpack_at(OP, program, first_op + (index - 1) * OP_BYTES)
  if not state or #state ~= HEADER_BYTES then
    return
  end
  local form, used, _, waiters, earliest, expiry, head = unpack_at(HEADER, state)
  if form ~= MUTEX or head ~= id or waiters > 1 or used < 1 or earliest <= now
    or expiry < now + WAITER_LEASE + LONGEST_STALL then
    return
  end
  local text = call('HGET', key, id)
  local deadline, rest_at = unpack_at('<d', text, DEADLINE_AT)
  if deadline > now + SILENT_BELOW and deadline <= now + WAITER_LEASE then
    call('HSET', key, id, sub(text, 1, DEADLINE_AT - 1) .. pack('<d', now + WAITER_LEASE) .. sub(text, rest_at))
    report(index, QUEUED, earliest, 1)
    return true
  end
end

for at = 1, #deferred, 4 do
  local reported, pushed, ok, has_run = #reports, #pushes, false, false
  local from = deferred[at + 1]
  if from == deferred[at + 2] and string.byte(program, first_op + (from - 1) * OP_BYTES) == KEEP then
    ok, has_run = pcall(refresh, deferred[at], from, deferred[at + 3])
  elseif mark_key and now <= not_after then
    -- Only its first write can be refused, by a server that is full or read-only.
    ok, has_run = pcall(hand_off, deferred[at], from, deferred[at + 2], deferred[at + 3])
  end
  if ok and has_run then
    deferred[at] = false
  else
    truncate(reports, reported)
    truncate(pushes, pushed)
    is_done = false
  end
end
