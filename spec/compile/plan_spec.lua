-- What the compiler makes of programs for an H100, seen through `explain`.
local neap = require "neap"

local H100 = { target = "sm_90" }

local function leaf(shape, dtype)
  local x = neap.zeros(shape, { dtype = dtype })
  x.requires_grad = true
  return x
end

local function names_of(rows)
  local names = {}
  for i, row in ipairs(rows) do
    names[i] = row.name
  end
  return names
end

local function bytes_of(rows)
  local bytes = 0
  for _, row in ipairs(rows) do
    bytes = bytes + row.bytes
  end
  return bytes
end

-- The plan of `fn` and its gradients, with a GEMM between them as in a model.
local function with_backward(fn, ...)
  return neap.explain(function(...)
    local y = fn(...)
    local upstream = y.ndim > 0 and y:detach():matmul(neap.zeros({ 256, 256 }, { dtype = y.dtype }))
      or nil
    return y, neap.gradients(y, { ... }, { upstream = upstream })
  end, { ... }, H100)
end

describe("a layer written by hand", function()
  local angles, targets = neap.zeros { 512, 256 }, neap.ones({ 4, 512 }, { dtype = "int64" })
  local CASES = {
    RMSNorm = {
      function(x, w) return x:rms_norm(w) end,
      function(x, w) return x * (x:square():mean(-1, { keepdim = true }) + 1e-6):rsqrt() * w end,
    },
    LayerNorm = {
      function(x, w) return x:layer_norm(w, w) end,
      function(x, w)
        local centred = x - x:mean(-1, { keepdim = true })
        return centred / (centred:square():mean(-1, { keepdim = true }) + 1e-5):sqrt() * w + w
      end,
    },
    softmax = {
      function(x) return x:softmax(-1) end,
      function(x)
        local powers = (x - x:max(-1, { keepdim = true })):exp()
        return powers / powers:sum(-1, { keepdim = true })
      end,
    },
    rotary = {
      function(x) return x:rope() end,
      function(x)
        local a, b = x:chunk(2, -1)
        local cos, sin = angles:chunk(2, -1)
        return neap.cat({ a * cos - b * sin, b * cos + a * sin }, -1)
      end,
    },
    ["cross-entropy"] = {
      function(x) return x:cross_entropy(targets) end,
      function(x) return (x:logsumexp(-1) - x:gather(-1, targets:unsqueeze(-1)):squeeze(-1)):mean() end,
    },
  }
  for name, case in pairs(CASES) do
    it("takes no more launches or bytes than the library's " .. name, function()
      local inputs = { leaf { 4, 512, 256 }, name:find "Norm" and leaf { 256 } or nil }
      local ours, theirs =
        with_backward(case[1], unpack(inputs)), with_backward(case[2], unpack(inputs))
      assert(#theirs <= #ours and #ours <= 5, tostring(ours) .. "\n" .. tostring(theirs))
      assert.is_true(bytes_of(theirs) <= 1.2 * bytes_of(ours))
    end)
  end
end)

describe("an update of 50 tensors", function()
  local weights, others = {}, {}
  for i = 1, 50 do
    weights[i], others[i] = leaf { 16 + i, 64 }, neap.zeros { 16 + i, 64 }
    weights[i].grad = neap.zeros { 16 + i, 64 }
  end
  local function each(update)
    return function()
      neap.no_grad(function()
        for i, weight in ipairs(weights) do
          update(weight, others[i])
        end
      end)
    end
  end
  local sgd, adam = neap.optim.SGD(weights, { lr = 0.1, momentum = 0.9 }), neap.optim.AdamW(weights)
  for name, update in pairs {
    SGD = function() sgd:step() end,
    AdamW = function() adam:step() end,
    Lion = each(function(weight, mean)
      weight:mul_(0.999):sub_((mean * 0.9 + weight.grad * 0.1):sign() * 1e-4)
      mean:mul_(0.99):add_(weight.grad * 0.01)
    end),
    ["a moving average"] = each(function(weight, mean) mean:mul_(0.99):add_(weight * 0.01) end),
  } do
    it("by " .. name .. " takes at most two launches", function()
      local rows = neap.explain(update, {}, H100)
      assert(#rows >= 1 and #rows <= 2, tostring(rows))
    end)
  end
end)

describe("a plan", function()
  local function half(...) return neap.zeros({ ... }, { dtype = "bfloat16" }) end

  it("gives a large GEMM a cheap epilogue on sm_90, and no costly one", function()
    local x, w = half(4096, 256), half(2048, 256)
    local function plan(activation, target)
      return names_of(
        neap.explain(function() return activation(neap.linear(x, w)) end, {}, { target = target })
      )
    end
    assert.same({ "linear+relu 4096 x 256 x 2048" }, plan(neap.relu, "sm_90"))
    assert.same({ "linear 4096 x 256 x 2048", "relu" }, plan(neap.relu, "sm_80"))
    assert.equal(2, #plan(function(h) return h:sin():erf():log() end, "sm_90"))
  end)

  it("starts a GEMV of two rows with its norm", function()
    local rows = neap.explain(
      function(x, w) return neap.linear(x:rms_norm(), w) end,
      { half(2, 512), half(64, 512) },
      H100
    )
    assert.same({ "rms_norm+linear 2 x 512 x 64" }, names_of(rows))
  end)

  it("makes one GEMV of a norm and all the parts of a quantised weight, up to 16 rows", function()
    local quantized = require "neap.ops.quantized"
    local parts = {}
    for i, type in ipairs { "q4_k", "q6_k" } do
      parts[i] = quantized.round(neap.zeros(32, 512), type)
    end
    local weight = quantized.new(parts)
    local function plan(rows)
      local function product(x) return neap.linear(x:rms_norm(), weight) end
      return neap.explain(product, { half(rows, 512) }, H100)
    end
    assert.same({ "rms_norm+quantized_linear 16 x 512 x 64" }, names_of(plan(16)))
    assert.same({ "rms_norm", "quantized_linear" }, names_of(plan(17)))
    assert.near(64 * (144 + 210), bytes_of(plan(1)), 4096)
  end)

  it("ends a GEMV with the activation that pairs its halves", function()
    local function gated(x, up, down)
      return neap.linear(neap.swiglu(neap.linear(x:rms_norm(), up):chunk(2, -1)), down)
    end
    assert.same(
      { "rms_norm+linear+swiglu 8 x 256 x 1024", "linear 8 x 512 x 256" },
      names_of(neap.explain(gated, { half(8, 256), half(1024, 256), half(256, 512) }, H100))
    )
  end)

  it("leaves out a GEMV's prologue if shared memory cannot hold the vectors", function()
    local function product(x, w) return neap.linear(x:silu(), w) end
    local rows = neap.explain(product, { half(16, 8192), half(64, 8192) }, H100)
    assert.same({ "silu", "linear 16 x 8192 x 64" }, names_of(rows))
  end)

  it("pads an odd vocabulary, and goes over its logits once", function()
    local x, w, targets =
      leaf { 1024, 16 }, leaf { 50257, 16 }, neap.ones({ 1024 }, { dtype = "int64" })
    local passes = 0
    for _, row in
      ipairs(neap.explain(function()
        local logits = neap.autocast("bfloat16", neap.linear, x, w)
        neap.cross_entropy((logits / 30):tanh() * 30, targets, { smoothing = 0.1 }):backward()
      end, {}, H100))
    do
      assert.is_nil(row.name:find "50257")
      passes = passes + (row.bytes > 1e8 and not row.name:find " x " and 1 or 0)
    end
    assert.equal(1, passes)
  end)

  it("computes a cast again in place of keeping it for backward", function()
    local x = leaf({ 4096, 256 }, "bfloat16")
    local rows = with_backward(function(y) return y:to("float32"):square():to "bfloat16" end, x)
    assert.is_true(rows[1].bytes < 5 * x:numel())
  end)

  it("has one GEMM each way for the layers of a gate", function()
    local gate, up, x = leaf { 512, 128 }, leaf { 512, 128 }, leaf { 256, 128 }
    local opt = neap.optim.SGD({ gate, up }, { lr = 0.1 })
    local names = table.concat(
      names_of(neap.explain(function()
        neap
          .autocast("bfloat16", function() return neap.linear(x, gate):silu() * neap.linear(x, up) end)
          :sum()
          :backward()
        opt:step()
      end, {}, H100)),
      ", "
    )
    assert.matches("linear 256 x 128 x 1024.*matmul 256 x 1024 x 128", names)
  end)

  it("has the same kernels for any batch", function()
    local function sources(batch, length)
      local list = {}
      local function layer(x, w, places) return (x + places):layer_norm(w):gelu() end
      for _, row in
        ipairs(
          with_backward(layer, leaf { batch, length, 256 }, leaf { 256 }, leaf { length, 256 })
        )
      do
        list[#list + 1] = row.name:find "norm"
            and not row.name:find "clone"
            and row.bytes > 1e7
            and row.source
          or nil
      end
      return list
    end
    assert.equal(2, #sources(24, 512))
    assert.same(sources(24, 512), sources(30, 700))
  end)

  it("cuts a long chain into kernels that share their code", function()
    local rows, sources =
      neap.explain(function(x)
        for i = 1, 1000 do
          x = (x * (0.5 + i)):sin()
        end
        return x
      end, { neap.zeros { 64 } }, H100), require("neap.compile.codegen.launches").sources
    assert.is_true(#rows > 1 and #rows < 20 and #sources(rows) <= 3)
  end)
end)

describe("explain", function()
  it("runs nothing, and gives each launch's bytes and lines", function()
    local x, line = neap.ones { 1000 }, debug.getinfo(1, "l").currentline
    local rows = neap.explain(function(y)
      local z = y * 2
      y:add_(z:exp())
    end, { x })
    assert.equal(1000, x:sum():item())
    assert.same({ "mul+exp+add", 8000 }, { rows[1].name, rows[1].bytes })
    local file = debug.getinfo(1, "S").short_src
    assert.same({ file .. ":" .. line + 2, file .. ":" .. line + 3 }, rows[1].lines)
    assert.matches(
      ("1 +0.008  mul%%+exp%%+add +plan_spec.lua:%d,%d"):format(line + 2, line + 3),
      tostring(rows)
    )
  end)

  it("gives a backward launch the line of its forward op", function()
    local x, w, line = leaf { 8, 8 }, leaf { 8, 8 }, debug.getinfo(1, "l").currentline
    local rows = neap.explain(function()
      local y = x:matmul(w)
      y:sum():backward()
    end)
    assert.matches(":" .. line + 2 .. "$", rows[#rows].lines[1])
    assert.is_nil(x.grad)
  end)

  it("gives the line of a tail call to a layer or an op", function()
    local layer, line = neap.nn.Linear(8, 8), debug.getinfo(1, "l").currentline
    local function by_layer(x) return layer(x) end
    local function by_op(x) return x:matmul(x) end
    local function deep(x, depth)
      if depth > 0 then return deep(x, depth - 1) end
      return by_op(by_layer(x))
    end
    local rows = neap.explain(function(x) return deep(x, 2e4) end, { neap.ones { 8, 8 } })
    assert.matches(":" .. line + 1 .. "$", rows[1].lines[1])
    assert.matches(":" .. line + 2 .. "$", rows[#rows].lines[1])
  end)

  it("shows the same lines in a profile", function()
    local line, show = debug.getinfo(1, "l").currentline, _G.print
    local compiled = neap.compile(function(x) return x:exp() + 1 end)
    _G.print = function() end
    local ok, rows = pcall(neap.profile, compiled, neap.ones { 8 })
    _G.print = show
    assert.equal("plan_spec.lua:" .. line + 1, assert(ok and rows)[1].lines)
  end)

  it("refuses what it cannot plan", function()
    assert.error_matches(
      function() neap.explain(print, {}, { target = "h100" }) end,
      'explain: target is "h100"'
    )
    assert.error_matches(
      function() neap.explain(print, { target = "sm_90" }) end,
      "options come after"
    )
    assert.error_matches(function() neap.explain(nil) end, "explain: fn")
  end)
end)
