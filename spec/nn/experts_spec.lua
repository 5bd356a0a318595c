local compare = require "spec.support.compare"
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

-- Every expert on every token, with a gate of 0 where it is not chosen.
local function dense(moe, x)
  local rows, experts = x:flatten(1, -2), #moe.up
  local chances = moe.router(rows):softmax(-1)
  local chosen = select(2, chances:topk(moe.top_k)):one_hot(experts):sum(2):to(x.dtype)
  local gates = chances * chosen
  if moe.normalize then gates = gates / gates:sum(-1, { keepdim = true }) end
  local gate, value = rows:matmul(moe.up):chunk(2, -1)
  local each = (gate:silu() * value):matmul(moe.down)
  local balance = experts * (chances:mean(1) * chosen:mean(1) / moe.top_k):sum()
  return (each * gates:t():unsqueeze(3)):sum(1):view(x.shape), balance
end

-- The results of a forward function, and all the gradients.
local function outcome(forward, moe, x)
  local y, balance = forward(moe, x)
  local loss = y:to(x.dtype):sin():sum() + balance
  return y, balance, unpack(neap.gradients(loss, { x, unpack(moe:parameters()) }))
end

local function call(moe, x) return moe(x) end

local function assert_same(wanted, got, tolerance)
  for i, each in ipairs(wanted) do
    compare.tensors("result " .. i, got[i], each, tolerance)
  end
end

on_devices("MoE", function(device)
  local function draw(shape, dtype)
    return neap.randn(shape, { device = device, dtype = dtype, requires_grad = true })
  end

  for _, options in ipairs { {}, { top_k = 1 }, { top_k = 3, normalize = false }, { top_k = 5 } } do
    it(("matches a dense mixture with %d choices"):format(options.top_k or 2), function()
      local moe, x = nn.MoE(6, 7, 5, options):to(device, "float64"), draw({ 3, 11, 6 }, "float64")
      assert_same({ outcome(dense, moe, x) }, { outcome(call, moe, x) }, 1e-12)
    end)
  end

  it("drops no token when all choose the same experts", function()
    local moe, x = nn.MoE(8, 8, 4):to(device), draw { 300, 8 }
    neap.no_grad(function() moe.router.weight:zero_() end)
    assert_same({ outcome(dense, moe, x) }, { outcome(call, moe, x) }, 1e-4)
    assert.near(1, select(2, moe(x)):item(), 1e-5)
  end)

  for _, dtype in ipairs { "float32", "bfloat16" } do
    it("follows new choices at each call when compiled, in " .. dtype, function()
      local moe = nn.MoE(32, 24, 6):to(device)
      local function step(x)
        return outcome(function() return neap.autocast(dtype, moe, x) end, moe, x)
      end
      for _, compiled in ipairs { neap.compile(step), device == "cpu" and interpret(step) or nil } do
        for _ = 1, 4 do
          local x = draw { 2, 77, 32 }
          assert_same({ step(x) }, { compiled(x) }, dtype == "float32" and 1e-4 or 2 ^ -5)
        end
      end
    end)
  end

  it("learns under compile and autocast, with Muon", function()
    local moe, x = nn.MoE(16, 16, 4):to(device), draw({ 64, 16 }):detach()
    local opt = neap.optim.Muon(moe:parameters(), { lr = 0.03 })
    local step = neap.compile(function()
      local y, balance = neap.autocast("bfloat16", moe, x)
      local loss = neap.mse_loss(y:to "float32", x:abs())
      opt:zero_grad();
      (loss + 0.01 * balance):backward()
      opt:step()
      return loss:detach()
    end)
    local first = step():item()
    for _ = 1, 40 do
      step()
    end
    assert.is_true(step():item() < first / 2)
  end)

  it("keeps a NaN to its own group's rows and weights", function()
    local x, weights = draw({ 200, 136 }, "bfloat16"), draw({ 3, 136, 136 }, "bfloat16")
    neap.no_grad(function() x[71] = 0 / 0 end)
    local y = x:grouped_matmul(weights, { 70, 3, 127 })
    y:square():sum():backward()
    assert.same({ { 71 } }, y:isnan():any(2):nonzero():totable())
    assert.same({ false, true, false }, weights.grad:isnan():any({ 2, 3 }):totable())
  end)

  it("takes no tokens", function()
    local y, balance = nn.MoE(4, 4, 3):to(device)(draw { 0, 4 })
    assert.same({ 0, 4 }, y.shape)
    assert.equal(0, balance:item())
  end)
end)

describe("experts refuse", function()
  local x, weights = neap.ones(3, 2), neap.ones(2, 2, 4)
  for _, case in ipairs {
    { "MoE: top_k is 3", nn.MoE, 4, 4, 2, { top_k = 3 } },
    { "MoE: x has shape [3, 2]", nn.MoE(4, 4, 2), x },
    { "it must be [3, 2, M]", neap.grouped_matmul, x, weights, { 1, 1, 1 } },
    { "x has shape [2, 2, 4]", neap.grouped_matmul, weights, weights, { 1, 1 } },
    { "counts is float32", neap.grouped_matmul, x, weights, neap.ones(2) },
    { "one dtype", neap.grouped_matmul, x, weights:to "float64", { 1, 2 } },
    { "add up to 0", neap.grouped_matmul, x, neap.ones(0, 2, 4), {} },
    { "bincount: index 0", neap.bincount, { 0, 1 }, 2 },
    { "bincount: index 9", neap.compile(neap.bincount), neap.tensor({ 1, 9 }):to "int64", 2 },
    { "like the ids", neap.bincount, { 1 }, 2, { weights = x } },
  } do
    it(case[1], function()
      expect.error(function() case[2](unpack(case, 3)) end, case[1])
    end)
  end
end)
