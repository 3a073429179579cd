-- The end of the lock script: stores the mark, sends the messages, and replies.
--
-- Takes  the mark, and all that the paths have to say
-- Gives  the script's reply

if must_write == 1 and mark_key and not mark then
  if not now then
    now, micros = clock()
  end
  draw_tokens(1)
end
if mark ~= stored_mark then
  -- A full server refuses this only if the script has written, and so granted, nothing.
  local stored = try('SET', mark_key, string.format('%d', mark))
  if stored.err and not find(stored.err, 'OOM', 1, true) then
    return stored
  end
end
if not deferred then
  return pack(REPLY, nonce, now or 0, thin_token, thin_reserved, '')
end

-- A message that cannot be sent is made up for by the waiter's next refresh.
local publish, from = sharded == 1 and 'SPUBLISH' or 'PUBLISH', 1
for at = 1, #pushes do
  local client = sub(pushes[at], 1, CLIENT_ID_BYTES)
  -- Neighbours of one client share a message, and so tend to come back in one call.
  if at == #pushes or sub(pushes[at + 1], 1, CLIENT_ID_BYTES) ~= client then
    try(publish, ARGV[2] .. client, at == from and pushes[at] or table.concat(pushes, '', from, at))
    from = at + 1
  end
end
for at = 1, announcements and #announcements or 0 do
  -- In Redisson's words. Which kind of channel Java listens on depends on its version.
  try('PUBLISH', announcements[at], '0')
  if sharded == 1 then
    try(publish, announcements[at], '0')
  end
end
return pack(REPLY, nonce, now, thin_token, thin_reserved, table.concat(reports))
