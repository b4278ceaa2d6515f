-- wrk script: posts the files named in a list in turn, with one header, and ends with one line of JSON.
local requests, at = {}, 0
local threads = 0

function setup(thread)
  threads = threads + 1
  thread:set("offset", threads * 97)
end

function init(arguments)
  for path in io.lines(arguments[1]) do
    local file = assert(io.open(path, "rb"))
    requests[#requests + 1] = wrk.format("POST", nil, {[arguments[2]] = arguments[3]}, file:read("*a"))
    file:close()
  end
  at = offset
end

function request()
  at = at % #requests + 1
  return requests[at]
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"rate": %f, "p50_ms": %f, "p99_ms": %f, "failed": %d}\n',
    (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end
