-- Lua and its libraries mean the same inside a compiled function.
local ffi = require "ffi"
local neap = require "neap"
local replays = require "spec.support.replays"

local compare, nn = replays.compare, neap.nn

local function ramp() return neap.arange(1, 4):to "float32" end
local function itself(i) return i end

describe("a compiled function", function()
  -- Each gives a function of the call's number, and maybe what `compare` takes to prepare it.
  local replayed, refused = {}, {}

  replayed["unpacks a list with a gap"] = function()
    return function(i) return ramp() * (select(3, unpack { i, nil, i }) or 0) end
  end
  replayed["reads what it has just logged"] = function()
    local log, losses = {}, {}
    return function(i)
      log[i] = {}
      log[i].loss = ramp() * i
      losses[#losses + 1] = log[i].loss
      return losses[#losses]
    end
  end
  replayed["clears a table"] = function()
    local parts = {}
    return function(i)
      require "table.clear"(parts)
      parts[#parts + 1] = ramp() * i
      return neap.cat(parts, 1)
    end
  end
  replayed["measures a list after filling a gap"] = function()
    local list = { 1 }
    return function()
      list[2] = 1
      local length = #list
      list[2] = nil
      return ramp() * length
    end, function(i) list[3] = i > 4 or nil end
  end
  replayed["has one tensor as a key by two ways"] = function()
    return function(a, b) return a * (({ [a] = 2 })[b] or 3) end, function(i)
      local x = ramp()
      return x, i % 3 == 0 and x or ramp()
    end
  end
  replayed["gives a custom op a number"] = function()
    local w = nn.parameter(ramp())
    local reverse = neap.custom {
      forward = function(x) return x * 1 end,
      backward = function(g, _, _, strength) return g * -strength end,
    }
    return function(i)
      w.grad = nil
      reverse(w, i):sum():backward()
      return w.grad
    end
  end
  replayed["schedules a smoothing and two scales"] = function()
    local w, targets = nn.parameter(neap.randn(4, 4)), neap.arange(1, 4)
    return function(i)
      w.grad = nil
      local logits = neap.attention(w, w, w, { scale = 1 / i }):matmul_bt(w, { scale = i / 4 })
      local loss = neap.cross_entropy(logits, targets, { smoothing = i / 20 })
      loss:backward()
      return w.grad + loss
    end
  end
  replayed["recomputes layers that keep state"] = function()
    local Layer = nn.module "Layer"
    function Layer:init()
      self.w, self.mean, self.calls = nn.parameter(ramp()), ramp(), 0
    end
    function Layer:forward(x)
      self.calls, self.mean = self.calls + 1, self.mean / 2 + x:detach()
      return (x * self.w * self.mean / self.calls):sin()
    end
    local first, layer = nn.Tanh(), Layer()
    return function(i)
      layer:zero_grad()
      neap.recompute(layer, neap.recompute(layer, first(ramp() / i))):sum():backward()
      return layer.w.grad + layer.mean + layer.calls
    end
  end
  replayed["branches on a bit"] = function()
    return function(i) return ramp() * (bit.band(i, 1) == 0 and 2 or 3) end
  end
  replayed["reads back an integer of the FFI"] = function()
    local array = ffi.new "int[1]"
    return function(i)
      array[0] = i / 3
      return ramp() * array[0]
    end
  end
  replayed["is given another environment"] = function()
    local fn = assert(loadstring "return ... * factor")
    return fn,
      function(i)
        if i % 6 == 1 then setfenv(fn, { factor = i }) end
        return ramp()
      end
  end
  replayed["uses a module that it loads"] = function()
    package.loaded.spec_table = nil
    package.preload.spec_table = function() return { x = ramp() } end
    local name = "spec_table"
    return function() return require(name).x * 2 end, function(i)
      if i == 6 then package.loaded.spec_table = { x = ramp() * 3 } end
    end
  end
  for name, case in pairs(replayed) do
    it(name, function()
      local runs, warnings = compare(12, function()
        local fn, prepare = case()
        return fn, prepare or itself
      end)
      assert.is_true(runs <= 4, runs)
      assert.is_nil(warnings:find "without compiling")
    end)
  end

  refused["makes an FFI object"] = function()
    return function(i)
      local array = ffi.new "float[1]"
      array[0] = array[0] + i
      return ramp() * array[0]
    end
  end
  refused["reads a 64-bit integer"] = function()
    local array = ffi.new "int64_t[1]"
    return function()
      array[0] = array[0] + 2
      return ramp() * tonumber(array[0])
    end
  end
  refused["steps through a string"] = function()
    local digits = ("31415"):gmatch "."
    return function() return ramp() * tonumber(digits()) end
  end
  refused["steps through a file"] = function()
    local lines = io.lines "spec/compile/lua_spec.lua"
    return function() return ramp() * #lines() end
  end
  refused["catches a read on the host"] = function()
    return function(i)
      local ok, value = pcall(function() return (ramp() * i):item(1) end)
      return ramp() * (ok and value or 0)
    end
  end
  refused["has a very long branch"] = function()
    local body = ("if i > 2 then k = k + i end\n"):rep(3000)
    local count = assert(loadstring("local i, k = ..., 0 if i then " .. body .. " end return k"))
    return function(i) return ramp() * count(i) end
  end
  for name, case in pairs(refused) do
    it("runs for real if it " .. name, function()
      local _, warnings = compare(5, function() return case(), itself end)
      assert.matches("runs without compiling", warnings)
    end)
  end

  it("yields to its caller", function()
    local call = coroutine.wrap(neap.compile(function(x) return x * coroutine.yield "asks" end))
    assert.equal("asks", call(ramp()))
    assert.equal(2, call(2):item(1))
  end)

  it("seeds with a number that changes", function()
    compare(4, function()
      return function(i)
        neap.seed(i)
        return neap.randn(3)
      end, itself
    end)
  end)

  it("raises a table with plain numbers", function()
    assert.same(
      { false, { code = 3 } },
      { pcall(neap.compile(function(n) error { code = n } end), 3) }
    )
  end)

  it("sets whether an argument requires a gradient", function()
    local freeze = neap.compile(function(x) x.requires_grad = false end)
    for _ = 1, 2 do
      local x = nn.parameter(ramp())
      freeze(x)
      assert.is_false(x.requires_grad)
    end
  end)

  it("counts each call in a table with other fields, in an argument, and by other steps", function()
    local meter, given, tokens = { sum = 0, count = 0 }, { step = 0 }, 0
    local f = neap.compile(function(state, x)
      meter.count, state.step, tokens = meter.count + 1, state.step + 1, tokens + x:numel()
    end)
    for i = 1, 4 do
      f(given, ramp())
      assert.same({ i, i, 4 * i }, { meter.count, given.step, tokens })
    end
  end)

  it("says once that it does not repeat a bare count", function()
    local _, warnings = compare(4, function() return ramp end)
    assert.equal(1, select(2, warnings:gsub("does not repeat the 1 that it adds to 'runs'", "")))
  end)
end)
