-- A wrk script. Arguments: a file of requests, the number of users, a delay in ms after each request, and a seed.
-- A line of the file is a path, a space, and the rest of a JSON body after its `user_id`.
local lines, user_count, delay_ms, request_count = {}, 1, 0, 0

function init(args)
  for line in io.lines(args[1]) do lines[#lines + 1] = {line:match("^(%S+) (.*)$")} end
  user_count, delay_ms = tonumber(args[2]), tonumber(args[3])
  if delay_ms == 0 then delay = nil end
  math.randomseed(tonumber(args[4]))
  wrk.headers["Content-Type"] = "application/json"
  wrk.headers["Authorization"] = "Bearer benchmark"
end

function delay()
  return math.floor(delay_ms + math.random())  -- wrk delays by whole milliseconds
end

function request()
  request_count = request_count + 1
  local line = lines[request_count % #lines + 1]
  return wrk.format("POST", line[1], nil, '{"user_id":"u' .. math.random(0, user_count - 1) .. '",' .. line[2])
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format("RESULT %f %f %f %d", summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000, errors.status + errors.read + errors.write + errors.timeout))
end
