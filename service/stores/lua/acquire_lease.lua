#!lua flags=allow-oom
-- Deletes the expired leases, and then takes or renews one. Returns 0 if it has another holder.
-- KEYS: leases (hash from name to the expiry time in ms, a space and the holder)
-- ARGV: name, holder, duration in ms, or 0 to release the lease
local leases_key, name, holder = KEYS[1], ARGV[1], ARGV[2]
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
local leases = redis.call('HGETALL', leases_key)
for i = 1, #leases, 2 do
  local expiry_ms, current_holder = string.match(leases[i + 1], '^(%d+) (.*)$')
  if tonumber(expiry_ms) <= now_ms then
    redis.call('HDEL', leases_key, leases[i])
  elseif leases[i] == name and current_holder ~= holder then
    return 0
  end
end
if ARGV[3] == '0' then
  redis.call('HDEL', leases_key, name)
else
  redis.call('HSET', leases_key, name, string.format('%d %s', now_ms + ARGV[3], holder))
end
return 1
