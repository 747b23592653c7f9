#!lua flags=no-writes
-- Returns (name, holder) of each unexpired lease in KEYS[1]. See acquire_lease.lua.
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local leases = redis.call('HGETALL', KEYS[1])
local unexpired_leases = {}
for i = 1, #leases, 2 do
  local expiry_ms, holder = string.match(leases[i + 1], '^(%d+) (.*)$')
  if tonumber(expiry_ms) > now_ms then unexpired_leases[#unexpired_leases + 1] = {leases[i], holder} end
end
return unexpired_leases
