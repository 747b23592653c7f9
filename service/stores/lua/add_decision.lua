#!lua
-- Adds a decision and deletes the user's expired ones. Returns 0 if a different decision has the same time.
-- KEYS: log, pending decisions (sorted set scored by time), cited decisions (hash keyed by time)
-- ARGV: time, record, 1 if cited, the log's length when the decision was computed, time of the oldest unexpired
--   decision, decision TTL in ms, retention in ms or 0
local log_key, pending_key, cited_key = KEYS[1], KEYS[2], KEYS[3]
local time, record, is_cited, user_version, decision_cutoff, decision_ttl_ms, retention_ms = unpack(ARGV)
-- A log only grows, so a shorter one was erased after the decision was computed. Its first entry is no event.
if math.max(redis.call('LLEN', log_key) - 1, 0) < tonumber(user_version) then return 1 end
local cited_record = redis.call('HGET', cited_key, time)
local existing_record = cited_record or redis.call('ZRANGEBYSCORE', pending_key, time, time)[1]
if existing_record and existing_record ~= record then return 0 end

-- No decision outlives the user's log.
local user_ttl_ms = redis.call('PTTL', log_key)
if user_ttl_ms < 0 then user_ttl_ms = retention_ms ~= '0' and tonumber(retention_ms) or nil end
if cited_record or is_cited == '1' then
  redis.call('HSET', cited_key, time, record)
  if user_ttl_ms then redis.call('PEXPIRE', cited_key, user_ttl_ms) end
else
  redis.call('ZADD', pending_key, time, record)
  redis.call('ZREMRANGEBYSCORE', pending_key, '-inf', '(' .. decision_cutoff)
  redis.call('PEXPIRE', pending_key, math.min(tonumber(decision_ttl_ms), user_ttl_ms or math.huge))
end
return 1
