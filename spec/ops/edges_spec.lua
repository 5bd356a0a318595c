-- Values at the ends of a dtype's range, and rows of -inf.
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local inf = math.huge

describe("an integer linspace", function()
  it("truncates its ends, and keeps whole values exact", function()
    local x = neap.linspace(4.3, -3, 50, { dtype = "int64" })
    assert.same({ 4, 3, -1, -2, -3 }, { x:item(1), x:item(2), x:item(36), x:item(43), x:item(50) })
  end)
end)

local SCALES = {
  float32 = { 1, 1e20, 1e-30, 2e37, 1e-37 },
  bfloat16 = { 2 ^ 70, 2 ^ -100 },
  float16 = { 2 ^ 12, 2 ^ -13 },
  float64 = { 1, 1e200, 1e-200, 1e307 },
}

---Calls `check` with each way of running a function.
local function each_way(device, check)
  check(function(fn) return fn end)
  check(neap.compile)
  if device == "cpu" then check(function(fn) return interpret(fn) end) end
end

on_devices("norms and deviations", function(device)
  local VALUES = { 3, -4, 0, 1 }
  local REDUCTIONS = {
    function(x, ...) return x:norm(...) end,
    function(x, ...) return x:std(...) end,
    function(x, dims) return x:norm(dims, { p = 3 }) end,
    function(x, dims) return x:norm(dims, { p = 200 }) end,
    function(x, dims) return x:norm(dims, { p = 1.5 }) end,
    function(x, dims) return (x + x:eq(0) * x:detach():max()):norm(dims, { p = -2 }) end,
  }

  for kind, scales in pairs(SCALES) do
    local function tensor(values, scale)
      local x = (neap.tensor(values, { dtype = "float64" }) * scale):to(device, kind)
      x.requires_grad = true
      return x
    end

    it("grow with their " .. kind .. " inputs, with the same gradients", function()
      for _, reduce in ipairs(REDUCTIONS) do
        local unit = neap.tensor(VALUES, { dtype = "float64", requires_grad = true })
        local wanted = reduce(unit)
        wanted:backward()
        each_way(device, function(wrap)
          local run = wrap(function(x)
            local y = reduce(x)
            return y:detach(), neap.gradients(y, { x })[1]
          end)
          for _, scale in ipairs(scales) do
            local y, grad = run(tensor(VALUES, scale))
            expect.close(wanted * scale, y)
            expect.close(unit.grad, grad, (kind == "float32" or kind == "float64") and 1e-4 or nil)
          end
        end)
      end
    end)

    it("clip " .. kind .. " gradients of any size", function()
      each_way(device, function(wrap)
        for _, scale in ipairs(scales) do
          local a, b = tensor({ 0 }, 1), tensor({ 0, 0 }, 1)
          a.grad, b.grad = tensor({ 3 }, scale):detach(), tensor({ 0, -4 }, scale):detach()
          local norm = wrap(function() return neap.optim.clip_grad_norm({ a, b }, 10) end)()
          expect.close(5 * scale, norm)
          expect.close({ 3 * math.min(scale, 2) }, a.grad)
        end
      end)
    end)
  end

  it("are right for each row and column, and for long ones", function()
    local scales = neap.tensor({ 1e25, 1, 1e-25 }, { dtype = "float64" })
    for _, length in ipairs { 5, 300, 70000 } do
      local wide = neap.randn(length, 3, { dtype = "float64" })
      local x = (wide * scales):to(device, "float32")
      local wanted = wide:square():sum(1):sqrt()
      each_way(device, function(wrap)
        local down, along = wrap(function(y) return y:norm(1), y:t():contiguous():norm(2) end)(x)
        expect.close(wanted, down:to "cpu" / scales, 1e-6)
        expect.close(wanted, along:to "cpu" / scales, 1e-6)
      end)
    end
  end)

  it("give a variance that fits, though its sum does not", function()
    for kind, size in pairs { float32 = 1e19, float64 = 1e154 } do
      local x = neap.tensor({ size, -size }, { dtype = kind, device = device }):tile { 50 }
      x.requires_grad = true
      local variance = x:var { correction = 0 }
      expect.close(size * size, variance)
      expect.close(x / 50, neap.gradients(variance, { x })[1])
    end
  end)

  it("give a deviation though float32 holds neither the mean nor the distances", function()
    local on = { device = device, requires_grad = true }
    each_way(device, function(wrap)
      local run = wrap(function(x)
        local y = x:std()
        return y:detach(), neap.gradients(y, { x })[1]
      end)
      expect.close(math.sqrt(2), (run(neap.tensor({ 2 ^ 24, 2 ^ 24 + 2 }, on))))
      local y, grad = run(neap.tensor({ 3e38, 3e38, 3e38, -3e38 }, on))
      expect.close(3e38, y)
      expect.close({ 1 / 6, 1 / 6, 1 / 6, -1 / 2 }, grad)
    end)
  end)

  it("pass on infinities and NaN", function()
    for _, kind in ipairs { "float32", "float64" } do
      local x = neap.tensor(
        { { inf, 1 }, { 0 / 0, 1 }, { 0, 0 } },
        { dtype = kind, device = device }
      )
      expect.close({ inf, 0 / 0, 0 }, x:norm(2))
      expect.close({ inf, 0 / 0, 0 }, x:norm(2, { p = 3 }))
      expect.close({ 1, 0 / 0, 0 }, x:norm(2, { p = -1 }))
    end
  end)

  it("leave Muon's step the same for a huge gradient", function()
    local grad, moved = neap.randn(4, 6, { device = device }), {}
    for i, scale in ipairs { 1, 2 ^ 80 } do
      moved[i] = neap.nn.parameter(grad:zeros_like())
      moved[i].grad = grad * scale
      neap.optim.Muon({ moved[i] }):step()
    end
    expect.close(moved[1], moved[2])
  end)

  it("give hypot and atan2 their gradients", function()
    for _, scale in ipairs { 1e25, 1e-25 } do
      local a = neap.tensor(3 * scale, { device = device, requires_grad = true })
      expect.close(5 * scale, a:hypot(4 * scale))
      expect.close(0.6, neap.gradients(a:hypot(4 * scale), { a })[1])
      expect.close(0.16 / scale, neap.gradients(a:atan2(4 * scale), { a })[1])
    end
  end)
end)

describe("on the CPU, rms_norm and layer_norm", function()
  it("take rows whose squares overflow or vanish", function()
    for kind, size in pairs { float32 = 1e25, float64 = 1e200 } do
      local x = neap.randn(2, 70, { dtype = kind, requires_grad = true })
      local upstream = neap.randn(2, 70, { dtype = kind })
      for _, name in ipairs { "rms_norm", "layer_norm" } do
        local wanted = x[name](x, { eps = 0 })
        local grad = neap.gradients(wanted, { x }, { upstream = upstream })[1]
        for _, scale in ipairs { size, 1 / size } do
          for _, create_graph in ipairs { false, true } do
            local y = neap[name](x * scale, { eps = 0 })
            local options = { upstream = upstream, create_graph = create_graph }
            expect.close(wanted, y)
            expect.close(grad, neap.gradients(y, { x }, options)[1])
          end
        end
      end
    end
  end)
end)

on_devices("a row of -inf that the loss does not use", function(device)
  local function ids(list) return neap.tensor(list, { dtype = "int64", device = device }) end
  local ignoring, plain = ids { 2, -100 }, ids { 2, 1 }
  local LOSSES = {
    logsumexp = function(x) return x:logsumexp(2)[1] end,
    ["logsumexp of logsumexp"] = function(x) return x:logsumexp(2):logsumexp() end,
    ["logsumexp down columns"] = function(x) return x:t():logsumexp(1, { keepdim = true })[1][1] end,
    softmax = function(x) return x:softmax()[1][2] end,
    ["softmax down columns"] = function(x) return x:t():softmax(1)[2][1] end,
    log_softmax = function(x) return x:log_softmax()[1][2] end,
    logaddexp = function(x) return x:select(2, 1):logaddexp(x:select(2, 2))[1] end,
    ["an ignored target"] = function(x) return x:cross_entropy(ignoring) end,
    ["an ignored target, smoothed"] = function(x)
      return x:cross_entropy(ignoring, { smoothing = 0.1 })
    end,
    ["a loss left out"] = function(x) return x:cross_entropy(plain, { reduction = "none" })[1] end,
    attention = function(x)
      local q = neap.eye(2, { device = device, dtype = x.dtype })
      return neap.attention(q, q, q, { mask = x })[1][1]
    end,
  }

  for name, loss in pairs(LOSSES) do
    it("has a gradient of 0 in " .. name, function()
      for _, kind in ipairs { "float32", "float64", "bfloat16" } do
        local options = { dtype = kind, device = device, requires_grad = true }
        local finite = neap.tensor({ { 0.5, 1 }, { -1e4, -1e4 } }, options)
        local wanted = neap.gradients(loss(finite), { finite })[1]
        local x = neap.tensor({ { 0.5, 1 }, { -inf, -inf } }, options)
        each_way(device, function(wrap)
          expect.close(wanted, wrap(function(y) return neap.gradients(loss(y), { y })[1] end)(x))
        end)
        expect.close(wanted, neap.gradients(loss(x), { x }, { create_graph = true })[1])
      end
    end)
  end

  it("still gives NaN from softmax if it is used", function()
    local x = neap.full({ 2 }, -inf, { device = device, requires_grad = true })
    each_way(device, function(wrap)
      local grad = wrap(function(y) return neap.gradients(y:softmax()[1], { y })[1] end)(x)
      assert.is_true(grad:isnan():all():item())
    end)
  end)
end)
