#!lua flags=allow-oom
-- Writes the marker KEYS[1] again, or creates it with the value ARGV[1]. Returns its value.
local value = redis.call('GET', KEYS[1]) or ARGV[1]
redis.call('SET', KEYS[1], value)
return value
