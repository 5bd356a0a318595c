-- What only a kernel can find: on the GPU it is raised by the next read.
local expect = require "spec.support.expect"
local gpu = require "spec.support.gpu"
local neap = require "neap"

local function specs(device)
  local function ones(...) return neap.ones({ ... }, { device = device }) end
  local function whole(list, dtype)
    return neap.tensor(list, { dtype = dtype or "int64", device = device })
  end

  local function raises(name, fn, ...)
    local pieces = { ... }
    it(name .. ", and the engine goes on", function()
      expect.error(function() return fn():totable() end, unpack(pieces))
      assert.same({ 2, 2 }, (ones(2) + 1):totable())
    end)
  end

  local function lookup(list, dtype)
    return function() return neap.embedding(whole(list, dtype), ones(5, 8)) end
  end

  local function loss(list, width)
    return function() return neap.cross_entropy(ones(#list, width), whole(list)) end
  end

  raises("an id past the table raises", lookup { 1, 6, 2 }, "index 6", "1..5")
  raises("an id of 0 raises", lookup({ 0 }, "int32"), "index 0", "add 1")
  raises("a negative id raises", lookup { -3 }, "index -3")
  raises("a huge id raises", lookup { 2 ^ 40 + 1 }, "index 1099511627777")
  raises("a label past the classes raises", loss({ 1, 8 }, 7), "8", "1..7")
  raises("a label past many classes raises", loss({ 5001, 1 }, 5000), "5001", "1..5000")
  raises("a label of 0 raises", loss({ 0, 1 }, 7), "add 1")
  raises(
    "an integer floor_divide by zero raises",
    function() return whole({ 4, 5 }):floor_divide(whole { 2, 0 }) end,
    "division by zero"
  )
  raises("an integer % by zero raises", function() return 7 % whole { 0 } end, "division by zero")

  for _, dtype in ipairs { "float32", "bfloat16" } do
    local function grouped(counts, wrap)
      local x, weights = ones(300, 8):to(dtype), ones(3, 8, 8):to(dtype)
      local function product(sizes) return x:grouped_matmul(weights, sizes) end
      return function() return (wrap and wrap(product) or product)(whole(counts)) end
    end
    local name = " of " .. dtype .. " rows raise"
    raises("too few counts" .. name, grouped { 1, 2, 3 }, "grouped_matmul", "add up to 6", "300")
    raises("too many counts" .. name, grouped({ 200, 300, 1 }, neap.compile), "add up to 501")
    raises("negative counts" .. name, grouped { 150, -1, 151 }, "a count is -1")
    raises("huge counts" .. name, grouped { 2 ^ 40, 0, 0 }, "a count is 1099511627776")
  end

  for _, name in ipairs { "index_copy_", "index_add_" } do
    it(name .. " with a bad id writes nothing", function()
      local x = ones(3, 8)
      expect.error(function() x[name](x, 1, whole { 1, 4, 2 }, 5):totable() end, "index 4")
      assert.equal(24, x:sum():item())
    end)
  end

  raises("a fault is raised by the read of another tensor", function()
    lookup { 9 }()
    return ones(1)
  end, "index 9")

  for _, name in ipairs { "AdamW", "SGD", "RMSprop", "Muon" } do
    it(name .. " leaves the weights alone behind a fault, eager and compiled", function()
      local weight = neap.nn.parameter(ones(5, 8))
      local opt = neap.optim[name]({ weight }, { lr = 0.01, weight_decay = 0.1 })
      local function step(ids)
        opt:zero_grad()
        neap.embedding(ids, weight):square():sum():backward()
        opt:step()
      end
      for _, fn in ipairs { step, neap.compile(step) } do
        for _ = 1, 3 do
          local before = weight:totable()
          expect.error(function()
            fn(whole { 1, 6 })
            neap.synchronize()
          end, "index 6")
          assert.same(before, weight:totable())
          fn(whole { 1, 5 })
          assert.is_true(weight:item(1, 1) < before[1][1])
        end
      end
    end)
  end
end

describe("faults", function() specs "cpu" end)

describe("faults #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  specs(gpu.device)
end)
