-- Compares the calls of a compiled function with those of the plain one.
local assert = require "luassert"
local neap = require "neap"

local replays = {}

local function assert_near(wanted, got, what)
  assert.same({ wanted.dtype, wanted.shape }, { got.dtype, got.shape }, what)
  local a, b = wanted:detach():to "float64", got:detach():to "float64"
  local off = ((a - b):abs() / (a:abs() + 1)):max():item()
  assert(off <= 1e-5, ("%s is off by %g"):format(what or "the result", off))
end

-- Runs `fn` with standard error caught.
function replays.quietly(fn, ...)
  local real, lines = io.stderr, {}
  rawset(io, "stderr", { write = function(_, text) lines[#lines + 1] = text end })
  local ok, problem = pcall(fn, ...)
  rawset(io, "stderr", real)
  assert(ok, problem)
  return table.concat(lines)
end

-- `build` gives a function, and one that prepares call number i and gives its arguments. Runs one
-- copy plainly and one compiled. Gives how often the second ran its Lua, and its warnings.
function replays.compare(calls, build)
  local results, runs = {}, 0
  local function run(is_compiled)
    neap.seed(1)
    local fn, prepare = build()
    local call = not is_compiled and fn
      or neap.compile(function(...)
        runs = runs + 1
        return fn(...)
      end)
    for i = 1, calls do
      local got = call((prepare or type)(i)):detach():clone()
      results[i] = results[i] or got
      assert_near(results[i], got, "call " .. i)
    end
  end
  run(false)
  local warnings = replays.quietly(run, true)
  return runs, warnings
end

return replays
