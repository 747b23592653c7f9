#!lua
-- Appends an entry to the choice sequence, unless an earlier attempt has. Returns its position.
-- KEYS: meta (hash), sequence (sorted set of entries scored by position)
-- ARGV: the entry, its number of choices
local position = redis.call('ZSCORE', KEYS[2], ARGV[1])
if position then return tonumber(position) end
position = redis.call('HINCRBY', KEYS[1], 'sequence', ARGV[2])
redis.call('ZADD', KEYS[2], position, ARGV[1])
return position
