-- Weights' gradients, put off until they can share a launch.
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local memory = require "neap.compile.passes.memory"
local neap = require "neap"

-- A step of layers with these widths. The `ballast` at its start leaves room in memory for the rest.
local function training(device, rows, widths, options)
  neap.seed(1)
  local layers = {}
  for i = 2, #widths do
    layers[i - 1] = neap.nn.Linear(widths[i - 1], widths[i])
  end
  local model = neap.nn.Sequential(layers):to(device)
  local parameters, x = model:parameters(), neap.randn({ rows, widths[1] }, { device = device })
  local upstream = neap.randn({ rows, widths[#widths] }, { device = device }) * (options.gain or 1)
  local kind = options.kind or "bfloat16"
  upstream = upstream:to(kind)
  local ballast = neap.ones({ options.ballast or 1, 1 }, { device = device })
  return function()
    local total = ballast:matmul(x:narrow(1, 1, 1)):sum()
    model:zero_grad()
    for _ = 1, options.passes or 1 do
      neap.autocast(kind, model, x):backward(upstream)
    end
    local results = { total, neap.optim.clip_grad_norm(parameters, math.huge) }
    for _, parameter in ipairs(parameters) do
      results[#results + 1] = parameter.grad:clone()
    end
    return results
  end
end

local function check(compile, ...)
  local step = training(...)
  local wanted, compiled = step(), compile(step)
  for _ = 1, 3 do
    for i, found in ipairs(compiled()) do
      local exact = wanted[i]:to "float64"
      assert.near(0, ((found:to "float64" - exact):norm() / exact:norm()):item(), 2e-3, i)
    end
  end
end

local function lists_in(steps)
  local names = {}
  for _, s in ipairs(steps) do
    names[#names + 1] = s.name and s.name:match "^.*, %d+ of depth"
  end
  return table.concat(names, "; ")
end

local function check_nothing_beside(steps)
  memory.link(steps, {})
  local behind = {}
  for at, s in ipairs(steps) do
    behind[at] = {}
    for _, earlier in ipairs(s.follows) do
      for each = 1, earlier do
        behind[at][each] = behind[at][each] or behind[earlier][each] or each == earlier
      end
    end
    for earlier = 1, at - 1 do
      assert.is_true(behind[at][earlier] or lists_in { s, steps[earlier] } == "")
    end
    s.follows = nil
  end
end

describe("a GPU's plan for weights' gradients", function()
  local function lists_of(...)
    local names
    local function compile(step)
      return interpret(step, 4, function(steps)
        names = lists_in(steps)
        check_nothing_beside(steps)
      end)
    end
    check(compile, "cpu", 2048, ...)
    return names
  end

  it(
    "makes several in one launch, with the biases' and their norm",
    function()
      assert.equal(
        "matmul+sum+sum_squares, 2 of depth",
        lists_of({ 256, 256, 256 }, { ballast = 16384 })
      )
    end
  )

  it("keeps those that add to one gradient apart", function()
    local names = lists_of({ 256, 248, 256 }, { ballast = 16384, passes = 2 })
    assert.matches("^[^;]*2 of depth;[^;]*2 of depth$", names)
  end)

  it(
    "takes no more memory for it",
    function() assert.equal("", lists_of({ 256, 256, 256 }, {})) end
  )
end)

describe("#cuda weights' gradients in one launch", function()
  if not gpu.device then return pending(gpu.absent) end

  local function compile(step)
    if select(3, require("neap.core").describe(gpu.device)) == 90 then
      assert.matches("of depth", lists_in(neap.explain(step)))
    end
    return neap.compile(step)
  end
  local EVEN, RAGGED = { 1024, 2048, 2048, 1024, 512 }, { 1000, 2008, 2040, 1016, 1000 }

  it("match those of separate ops", function()
    check(compile, gpu.device, 2048, EVEN, { ballast = 2 ^ 17 })
    check(compile, gpu.device, 2101, RAGGED, { ballast = 2 ^ 17, passes = 2, kind = "float16" })
  end)

  it("have a norm when their squares are beyond float32", function()
    for _, gain in ipairs { 1e-28, 1e22 } do
      check(compile, gpu.device, 2048, EVEN, { ballast = 2 ^ 17, gain = gain })
    end
  end)
end)
