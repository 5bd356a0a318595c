-- GEMMs of 17 to 128 rows, with the kernel after them as their epilogue.
local expect = require "spec.support.expect"
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local STEPS = 4

-- Each cell has so many gates, and gives the next h and c from its input's share and h's.
local CELLS = {
  elman = { 1, function(x, y, _, c) return (x + y):tanh(), c end },
  gated = {
    2,
    function(x, y, h, c)
      local gate, new = (x + y):chunk(2, 2)
      return h + gate:sigmoid() * (new:tanh() - h), c
    end,
  },
  gru = {
    3,
    function(x, y, h, c)
      local x_reset, x_update, x_new = x:chunk(3, 2)
      local reset, update, new = y:chunk(3, 2)
      new = (x_new + (x_reset + reset):sigmoid() * new):tanh()
      return new + (x_update + update):sigmoid() * (h - new), c
    end,
  },
  lstm = {
    4,
    function(x, y, _, c)
      local input, forget, new, output = (x + y):chunk(4, 2)
      c = forget:sigmoid() * c + input:sigmoid() * new:tanh()
      return output:sigmoid() * c:tanh(), c
    end,
  },
  five = {
    5,
    function(x, y, h, c)
      local input, forget, new, output, carry = (x + y):chunk(5, 2)
      c = forget:sigmoid() * c + input:sigmoid() * new:tanh()
      return output:sigmoid() * c:tanh() + carry:sigmoid() * h, c
    end,
  },
}

---A function that gives a recurrence's last state and its gradients, and a maker of its arguments.
local function recurrence(case, device)
  local gates, cell = unpack(CELLS[case[1]])
  local rows, width, on = case[2], case[3], { dtype = case.dtype or "bfloat16", device = device }
  local function run(x, first, weight, bias)
    local h, c, matrix = first, first, case.is_made and weight * 0.5 or weight
    for _, share in ipairs(x:unbind()) do
      local y = case.is_down and h:matmul_bias(matrix, bias) or neap.linear(h, matrix, bias)
      h, c = cell(share, y, h, c)
    end
    return { h, unpack(neap.gradients(h:square():sum(), { x, first, weight, bias })) }
  end
  return run,
    function()
      local shape = case.is_down and { width, gates * width } or { gates * width, width }
      local inputs = {
        neap.randn({ STEPS, rows, gates * width }, on),
        neap.randn({ rows, width }, on),
        neap.randn(shape, on) / math.sqrt(width),
        neap.randn({ gates * width }, on),
      }
      for _, x in ipairs(inputs) do
        x.requires_grad = true
      end
      return inputs
    end
end

local function thin_sources(fn, inputs, target)
  local sources = {}
  for _, row in ipairs(neap.explain(fn, inputs, { target = target or "sm_90" })) do
    sources[#sources + 1] = (row.source or ""):find "ThinGemm<" and row.source or nil
  end
  return sources
end

local function check(case, device, compile)
  local run, draw = recurrence(case, device)
  local compiled = compile(run)
  assert.is_true(#thin_sources(run, draw()) >= STEPS)
  for _ = 1, device == "cpu" and 1 or 4 do -- the first runs kernel by kernel, and the others as a graph
    neap.scope(function()
      local inputs = draw()
      local wanted, again = run(unpack(inputs)), compiled(unpack(inputs))
      for i, got in ipairs(compiled(unpack(inputs))) do
        local scale = wanted[i]:abs():max():item()
        expect.close(wanted[i]:to "float32" / scale, got:to "float32" / scale, 0.03)
        assert.is_true(got:eq(again[i]):all():item())
      end
    end)
  end
end

-- Each operand is a part of a wider one, and the epilogue draws, looks up and broadcasts both ways.
local function check_epilogue(device, compile)
  local function run(x, weight, rows, ids, scale)
    local y = neap.linear(x:narrow(2, 4, 600), weight:narrow(2, 1, 600))
    local z = neap.dropout(y * scale, 0.25) + neap.embedding(ids, rows) * rows[1]
    return z
  end
  local on, compiled = { dtype = "bfloat16", device = device }, compile(run)
  local inputs = { neap.randn({ 45, 610 }, on), neap.randn({ 202, 608 }, on) / 25 }
  inputs[3], inputs[5] = neap.randn({ 9, 202 }, on), neap.randn({ 45, 1 }, on)
  inputs[4] = neap.randint(1, 9, { 45 }, { device = device })
  assert.equal(1, #thin_sources(run, inputs))
  for call = 1, 3 do
    neap.seed(call)
    local wanted = run(unpack(inputs))
    neap.seed(call)
    local got = compiled(unpack(inputs))
    expect.close(wanted, got, 0.05)
  end
end

local function name_of(case) return ("%s of %d x %d"):format(unpack(case)) end

local SMALL = {
  { "lstm", 24, 40 },
  { "gru", 17, 72, is_made = true },
  { "five", 70, 24, is_down = true },
  { "elman", 33, 51, dtype = "float16" },
}

describe("a thin GEMM's plan, run on the CPU,", function()
  for _, case in ipairs(SMALL) do
    it("gives the eager values for " .. name_of(case), function() check(case, "cpu", interpret) end)
  end

  it("takes any pointwise epilogue", function() check_epilogue("cpu", interpret) end)
end)

describe("a plan", function()
  local function draw(...) return neap.randn({ ... }, { dtype = "bfloat16" }) end
  local function layer(x, weight) return neap.linear(x, weight):tanh() end
  local function early_reads(fn, ...)
    local all = {}
    for i, source in ipairs(thin_sources(fn, { ... })) do
      all[i] = source:match "gemm.start%(.-, (%a+)%);" == "true"
    end
    return all
  end

  it("has a thin GEMM only on Hopper, for 17 to 128 rows, and if the weight fits", function()
    for rows, count in pairs { [16] = 0, [17] = 1, [128] = 1, [129] = 0 } do
      assert.equal(count, #thin_sources(layer, { draw(rows, 256), draw(256, 256) }))
    end
    assert.same({}, thin_sources(layer, { draw(64, 256), draw(256, 256) }, "sm_80"))
    assert.same({}, thin_sources(layer, { draw(64, 8192), draw(8, 8192) }))
  end)

  it("has one launch for each step of an LSTM or a GRU, each way", function()
    for class, width in pairs { LSTM = 64, GRU = 56 } do
      local model = neap.nn[class](8, width)
      local function launches(length)
        local function run(x) neap.autocast("bfloat16", model, x):sum():backward() end
        return #neap.explain(run, { neap.randn(length, 20, 8) }, { target = "sm_90" })
      end
      assert.equal(2 * 4, launches(14) - launches(10))
    end
  end)

  it("reads a weight early only if nothing can still be writing it", function()
    local x, weight = draw(32, 64), draw(2, 64, 64)
    local function chain(h, first, second) return layer(layer(layer(h, first), first), second) end
    assert.same({ true, true, true }, early_reads(chain, x, weight[1], weight[2]))
    local function after_writes(h, both)
      both[1]:mul_(2)
      both[2]:mul_(3)
      return chain(h, both[1], both[2])
    end
    assert.same({ false, true, false }, early_reads(after_writes, x, weight))
  end)

  it("leaves a large weight that is made for one GEMM to the library", function()
    local function scaled(x, weight) return layer(x, weight * 2) end
    assert.same({ false }, early_reads(scaled, draw(32, 64), draw(64, 64)))
    assert.same({}, early_reads(scaled, draw(32, 1024), draw(1032, 1024)))
  end)

  it("joins a cell to the last of its GEMMs", function()
    local function cell(x, h, first, second)
      return (neap.linear(x, first) + neap.linear(h, second)):tanh()
    end
    local inputs = { draw(32, 40), draw(32, 64), draw(64, 40), draw(64, 64) }
    assert.truthy(thin_sources(cell, inputs)[1]:find "ThinGemm<bfloat16, 32, 64,")
  end)
end)

describe("a thin GEMM #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  for _, case in ipairs {
    { "lstm", 64, 1024 },
    { "lstm", 128, 1024, dtype = "float16" },
    { "gru", 100, 768, is_down = true },
    { "gru", 50, 500 },
    { "lstm", 20, 650, is_down = true },
    { "lstm", 65, 333 },
    { "gated", 41, 1000, is_made = true },
    { "elman", 127, 2048 },
    unpack(SMALL),
  } do
    it(
      "gives the eager values, and the same each time, for " .. name_of(case),
      function() check(case, gpu.device, neap.compile) end
    )
  end

  it("takes any pointwise epilogue", function() check_epilogue(gpu.device, neap.compile) end)
end)
