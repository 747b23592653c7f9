#!lua
-- Appends to one user's log each record whose event key is new. Returns the fields of an AppendResult.
-- KEYS: log, index, pending decisions, cited decisions, exposure
-- ARGV: revision token of a new log, retention in ms or 0, time of the oldest unexpired decision, decision TTL in
--   ms, record count, the records, then the times of the cited decisions
-- The log is a list: the revision token, then the records. A short log is scanned, and a long one is indexed.
local log_key, index_key, pending_key, cited_key, exposure_key = unpack(KEYS)
local revision_token = ARGV[1]
local retention_ms = ARGV[2]
local decision_cutoff = tonumber(ARGV[3])
local decision_ttl_ms = tonumber(ARGV[4])
local record_count = tonumber(ARGV[5])
local MAX_UNINDEXED_LENGTH = 64
local MAX_PUSHED_ENTRIES = 1000 -- `unpack` is limited by Lua's stack

-- The event key is the record's first field: a MessagePack bin 8 (0xc4) or bin 16.
local function read_event_key(record)
  -- The header of an array of more than 15 fields (0xdc) has two more bytes.
  if string.byte(record, 1) == 0xdc then record = string.sub(record, 3) end
  local type_byte, high_byte, low_byte = string.byte(record, 2, 4)
  if type_byte == 0xc4 then return string.sub(record, 4, 3 + high_byte) end
  return string.sub(record, 5, 4 + high_byte * 256 + low_byte)
end

-- See `advance_revision_token` in interface.py.
local function advance_revision_token(token, record)
  local digest = redis.sha1hex(token .. record)
  local high, low = tonumber(string.sub(digest, 1, 8), 16), tonumber(string.sub(digest, 9, 16), 16)
  return struct.pack('>c1I4I4', ARGV[1], high, low)
end

local length = redis.call('LLEN', log_key) - 1
local is_new_log = length < 0
local new_entries = {}
if is_new_log then
  length = 0
  new_entries[1] = revision_token
  redis.call('DEL', index_key)
else
  revision_token = redis.call('LINDEX', log_key, 0)
end

local has_index = length > MAX_UNINDEXED_LENGTH and redis.call('EXISTS', index_key) == 1
local unindexed_positions = {}
if length > 0 and not has_index then
  for position, record in ipairs(redis.call('LRANGE', log_key, 1, -1)) do
    unindexed_positions[read_event_key(record)] = position
  end
end

local function push_new_entries()
  if #new_entries > 0 then redis.call('RPUSH', log_key, unpack(new_entries)) end
  new_entries = {}
end

local positions = {}
local existing_records = {}
for i = 1, record_count do
  local record = ARGV[5 + i]
  local event_key = read_event_key(record)
  local position = unindexed_positions[event_key] or has_index and tonumber(redis.call('HGET', index_key, event_key))
  if position then
    push_new_entries()
    positions[i] = position
    existing_records[i] = redis.call('LINDEX', log_key, position)
  else
    length = length + 1
    new_entries[#new_entries + 1] = record
    if #new_entries == MAX_PUSHED_ENTRIES then push_new_entries() end
    -- The token of a new log is random anyway.
    if not is_new_log then revision_token = advance_revision_token(revision_token, record) end
    positions[i] = length
    existing_records[i] = false
    unindexed_positions[event_key] = length
  end
end
push_new_entries()
if length > MAX_UNINDEXED_LENGTH then
  for event_key, position in pairs(unindexed_positions) do redis.call('HSET', index_key, event_key, position) end
end
if not is_new_log then redis.call('LSET', log_key, 0, revision_token) end

local decisions = {}
for i = 6 + record_count, #ARGV do
  local time = ARGV[i]
  local decision = redis.call('HGET', cited_key, time)
  if not decision and tonumber(time) >= decision_cutoff then
    decision = redis.call('ZRANGEBYSCORE', pending_key, time, time)[1]
    if decision then
      redis.call('HSET', cited_key, time, decision)
      redis.call('ZREMRANGEBYSCORE', pending_key, time, time)
    end
  end
  decisions[#decisions + 1] = decision or false
end

if retention_ms ~= '0' then
  for _, key in ipairs({log_key, index_key, cited_key, exposure_key}) do redis.call('PEXPIRE', key, retention_ms) end
  redis.call('ZREMRANGEBYSCORE', pending_key, '-inf', '(' .. ARGV[3])
  redis.call('PEXPIRE', pending_key, math.min(tonumber(retention_ms), decision_ttl_ms))
elseif redis.call('PERSIST', log_key) == 1 then
  redis.call('PERSIST', index_key)
  redis.call('PERSIST', cited_key)
  redis.call('PERSIST', exposure_key)
  redis.call('PEXPIRE', pending_key, decision_ttl_ms)
end
return {length, positions, existing_records, decisions}
