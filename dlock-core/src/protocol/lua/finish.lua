-- The end of the lock script: stores the mark, sends the messages, and replies.

if must_write == 1 and mark_key and not mark then
  draw_tokens(1)
end
if mark then
  -- A full server refuses this only if the script has written, and so granted, nothing.
  local stored = try('SET', mark_key, string.format('%d', mark))
  if stored.err and not find(stored.err, 'OOM', 1, true) then
    return stored
  end
end
-- A message that cannot be sent is made up for by the waiter's next refresh.
for at = 1, outbox and #outbox or 0 do
  try(unpack(outbox[at]))
end
return pack('<ddddc0', nonce, now, thin_token, thin_reserved, report_list and table.concat(report_list) or '')
