-- Cross-entropy inside the GEMM that makes its logits.
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local function error_of(found, wanted)
  return ((found:to "float64" - wanted):norm() / wanted:norm()):item()
end

-- Tiles and pairs of bands are both ragged. `gain` scales the logits of some rows.
local function head_of(device, rows, classes, depth)
  neap.seed(1)
  local on = { device = device }
  local head = {
    x = neap.randn({ 2, rows / 2, depth }, on),
    weight = neap.randn({ classes, depth }, on) * depth ^ -0.5,
    bias = neap.randn({ classes }, on),
    targets = neap.randint(1, classes, { 2, rows / 2 }, on),
    upstream = neap.randn({ 2, rows / 2 }, on),
  }
  head.targets[{ 1, { 1, 40, 3 } }] = -100
  head.targets[{ 1, 2 }], head.targets[{ 2, rows / 2 }] = 1, classes
  head.upstream[{ 2, { 1, 9 } }] = 0
  return head
end

-- The loss and its gradients. With `is_exact`, only the logits are rounded to bfloat16.
local function slopes(head, options, is_exact)
  local leaves = { head.x, head.weight, options.has_bias and head.bias or nil }
  for i, leaf in ipairs(leaves) do
    leaves[i] = (is_exact and leaf:to("bfloat16"):to "float64" or leaf):detach()
    leaves[i].requires_grad = true
  end
  local logits
  if is_exact then
    logits = neap.linear(unpack(leaves))
    logits = logits + (logits:to("bfloat16"):to "float64" - logits):detach()
  else
    logits = neap.autocast("bfloat16", neap.linear, unpack(leaves))
  end
  local loss = neap.cross_entropy(logits, head.targets, { reduction = options.reduction })
  local total = options.reduction == "none" and (loss * head.upstream):sum() or loss
  return { loss:detach(), unpack(neap.gradients(total, leaves)) }
end

local function specs(device, compile, rows, classes, depth)
  local function check(head, options)
    local run = compile(function() return slopes(head, options) end)
    local wanted, first = slopes(head, options, true), run()
    for _ = 1, 2 do
      for i, found in ipairs(run()) do
        assert.near(0, error_of(found, wanted[i]), i == 1 and 2e-4 or 2 ^ -8, i)
        assert.is_true(neap.equal(found, first[i]))
      end
    end
  end

  it("errs by no more than a rounding to bfloat16", function()
    local head = head_of(device, rows, classes, depth)
    check(head, { reduction = "mean" })
    check(head, { reduction = "none", has_bias = true })
  end)

  it("repairs rows whose target is far below their best class", function()
    local head = head_of(device, rows, classes, depth)
    head.x[{ 2, { 1, 60 } }]:mul_(100)
    head.x[{ 1, { 1, 5 } }]:mul_(12)
    head.bias:sub_(300)
    check(head, { reduction = "sum", has_bias = true })
  end)

  it("gives an infinite loss and finite gradients to a target that is ruled out", function()
    local head = head_of(device, rows, classes, depth)
    head.bias[1] = -math.huge
    local options = { reduction = "none", has_bias = true }
    local found, wanted = compile(slopes)(head, options), slopes(head, options)
    assert.equal(math.huge, found[1][{ 1, 2 }]:item())
    assert.is_true(neap.equal(found[1]:isinf(), wanted[1]:isinf()))
    for i = 2, 4 do
      assert.near(0, error_of(found[i], wanted[i]:to "float64"), 0.01, i)
    end
  end)

  it("keeps an ignored row's NaN out of the gradients of the input and the bias", function()
    local head = head_of(device, rows, classes, depth)
    head.x[{ 1, 1 }] = 0 / 0
    local options = { reduction = "mean", has_bias = true }
    local found, wanted = compile(slopes)(head, options), slopes(head, options)
    for _, i in ipairs { 1, 2, 4 } do
      assert.near(0, error_of(found[i], wanted[i]:to "float64"), 0.01, i)
    end
  end)

  it("names a bad target", function()
    local head = head_of(device, rows, classes, depth)
    head.targets[{ 1, 2 }] = classes + 1
    assert.error_matches(
      function() compile(slopes)(head, { reduction = "mean" })[1]:item() end,
      "cross_entropy.*index " .. classes + 1 .. " is outside"
    )
  end)
end

describe("a GPU's plan for a GEMM and its cross-entropy", function()
  local function planned(fn)
    return interpret(fn, 2, function(steps)
      local names = {}
      for i, s in ipairs(steps) do
        names[i] = s.name or s.op
      end
      assert.matches("linear+cross_entropy", table.concat(names, "; "), 1, true)
    end)
  end
  specs("cpu", planned, 270, 264, 24)

  it("keeps the logits where something else needs them, or their range is too short", function()
    local head = head_of("cpu", 2400, 2056, 8)
    local function is_joined(kind, options, after)
      local function run(weight)
        local logits = neap.autocast(kind, neap.linear, head.x, weight)
        neap.cross_entropy(logits, head.targets, options):backward()
        return after and after(logits)
      end
      local plan = neap.explain(run, { neap.nn.parameter(head.weight) }, { target = "sm_90" })
      return tostring(plan):find("linear+cross_entropy", 1, true) ~= nil
    end
    assert.is_true(is_joined("bfloat16", {}))
    assert.is_false(is_joined("float16", {}))
    assert.is_false(is_joined("bfloat16", { smoothing = 0.1 }))
    assert.is_false(is_joined("bfloat16", {}, function(logits) return logits:argmax(-1) end))
  end)
end)

describe("#cuda a GEMM and its cross-entropy", function()
  if not gpu.device then return pending(gpu.absent) end
  specs(gpu.device, neap.compile, 2402, 4104, 72)
end)
