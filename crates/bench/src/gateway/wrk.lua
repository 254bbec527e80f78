-- Prints one line of JSON totals. Given a body as its argument, it also compares every answer with it.

local threads = {}
wrong = 0

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  -- wrk reads bodies only if `response` exists, and is much slower then.
  if args[1] then
    response = function(status, _, body)
      if status ~= 200 or body ~= args[1] then
        wrong = wrong + 1
      end
    end
  end
end

function done(summary)
  local failures = 0
  for _, count in pairs(summary.errors) do
    failures = failures + count
  end
  for _, thread in ipairs(threads) do
    failures = failures + thread:get("wrong")
  end
  print(string.format('{"answers":%d,"bytes":%d,"failures":%d}', summary.requests, summary.bytes, failures))
end
