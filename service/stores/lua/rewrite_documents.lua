#!lua flags=allow-oom
-- Overwrites and deletes document versions. Returns 0, and changes nothing, if an expected version differs.
-- KEYS: latest (sorted set of names scored by version), versions (hash from version to value)
-- ARGV: n, n × (name, expected version), then (version, value) for each change. An empty value deletes.
local latest_key, versions_key = KEYS[1], KEYS[2]
local first_change = 2 + 2 * tonumber(ARGV[1])
for i = 2, first_change - 1, 2 do
  if tonumber(redis.call('ZSCORE', latest_key, ARGV[i]) or 0) ~= tonumber(ARGV[i + 1]) then return 0 end
end
for i = first_change, #ARGV, 2 do
  local version, value = ARGV[i], ARGV[i + 1]
  if value == '' then
    redis.call('HDEL', versions_key, version)
    -- Redis shrinks a hash by one bucket for each lookup, and frees the old table only when it has finished.
    redis.call('HMGET', versions_key, version, version, version)
  else
    redis.call('HSET', versions_key, version, value)
  end
end
return 1
