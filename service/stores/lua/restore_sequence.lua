#!lua
-- Stores entries of the choice sequence at their own positions, and raises its head.
-- KEYS: meta (hash), sequence (sorted set of entries scored by position)
-- ARGV: the head, then (position, entry) for each entry
for i = 2, #ARGV, 2 do
  redis.call('ZREMRANGEBYSCORE', KEYS[2], ARGV[i], ARGV[i])
  redis.call('ZADD', KEYS[2], ARGV[i], ARGV[i + 1])
end
if tonumber(ARGV[1]) > tonumber(redis.call('HGET', KEYS[1], 'sequence') or 0) then
  redis.call('HSET', KEYS[1], 'sequence', ARGV[1])
end
return 1
