-- Does for keys with no TTL what a TTL would do.
--
-- KEYS   locks and latches
-- Reply  for each, when it runs out, in ms; 0 if it is gone now, or never will be

--include format
--include ending

local now, ends = clock(), {}
for at, key in ipairs(KEYS) do
  local ok, state, ends_at = pcall(read_if_alive, key, now)
  -- One with a TTL stays listed too, since a renewal that takes that off may be on its way.
  ends[at] = ok and state and (ends_at or now + call('PTTL', key)) or 0
  if ends[at] < now or ends[at] >= NEVER then
    ends[at] = 0
  end
end
return ends
