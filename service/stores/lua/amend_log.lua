#!lua
-- Replaces records of a user's log and appends an amendment. Returns 0 if the revision token is stale.
-- KEYS: log
-- ARGV: expected revision token, new revision token, amendment, then (position, record) for each replacement
local log_key = KEYS[1]
if redis.call('LINDEX', log_key, 0) ~= ARGV[1] then return 0 end
for i = 4, #ARGV, 2 do redis.call('LSET', log_key, ARGV[i], ARGV[i + 1]) end
redis.call('RPUSH', log_key, ARGV[3])
redis.call('LSET', log_key, 0, ARGV[2])
return 1
