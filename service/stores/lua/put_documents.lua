#!lua
-- Stores each document whose body changed under the next version. Returns the version of every document, or
-- nil if an expected version does not match.
-- KEYS: meta (hash), latest (sorted set of names scored by version), versions (hash from version to value),
--   deleted (hash from name to the version that its latest deletion replaced)
-- ARGV: format version, n, n × (name, expected version), then (name, value) for each document
-- A value is 8 bytes of time, 2 of name length, the name and the body.
local meta_key, latest_key, versions_key, deleted_key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local BATCH_SIZE = 1000 -- documents per command, because `unpack` returns at most 8,000 values

local first_document = 3 + 2 * tonumber(ARGV[2])
for i = 3, first_document - 1, 2 do
  if tonumber(redis.call('ZSCORE', latest_key, ARGV[i]) or 0) ~= tonumber(ARGV[i + 1]) then return false end
end

local head = tonumber(redis.call('HGET', meta_key, 'head') or 0)
local head_value = nil
local document_versions = {}
for start = first_document, #ARGV, 2 * BATCH_SIZE do
  local names = {}
  for i = start, math.min(start + 2 * BATCH_SIZE - 1, #ARGV), 2 do names[#names + 1] = ARGV[i] end
  local stored_versions = redis.call('ZMSCORE', latest_key, unpack(names))
  for i = 1, #names do stored_versions[i] = stored_versions[i] or '0' end

  local hset_arguments = {}
  local zadd_arguments = {}
  local argument_index_by_name = {} -- a batch may hold several versions of one name
  for i, previous_value in ipairs(redis.call('HMGET', versions_key, unpack(stored_versions))) do
    local name = names[i]
    local value = ARGV[start + 2 * i - 1]
    local version = stored_versions[i]
    local index = argument_index_by_name[name]
    if index then
      version = hset_arguments[index]
      previous_value = hset_arguments[index + 1]
    end
    -- Most changed values differ in their last bytes, and `string.sub` is slow on long ones.
    if not previous_value or string.sub(previous_value, -2) ~= string.sub(value, -2)
        or string.sub(previous_value, 9) ~= string.sub(value, 9) then
      if previous_value and #value == 10 + #name then redis.call('HSET', deleted_key, name, version) end
      head = head + 1
      head_value = value
      version = string.format('%d', head)
      index = #hset_arguments + 1
      hset_arguments[index], hset_arguments[index + 1] = version, value
      zadd_arguments[index], zadd_arguments[index + 1] = version, name
      argument_index_by_name[name] = index
    end
    document_versions[#document_versions + 1] = tonumber(version)
  end
  if #hset_arguments > 0 then
    redis.call('HSET', versions_key, unpack(hset_arguments))
    redis.call('ZADD', latest_key, unpack(zadd_arguments))
  end
end
if head_value then
  redis.call('HSET', meta_key, 'head', head, 'time', string.sub(head_value, 1, 8), 'format', ARGV[1])
end
return document_versions
