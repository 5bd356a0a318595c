-- Compiled networks of convolutions, whose tensors the compiler keeps with channels last.
local compare = require "spec.support.compare"
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local nn = neap.nn
local KEEP = { keepdim = true }

-- What a user might put between two convolutions. Each keeps the shape of [N, C, H, W].
local MOVES = {
  function(x, norm) return norm(x):tanh() end,
  function(x, norm) return norm(x) + x end,
  function(x) return x * x:mean({ 3, 4 }, KEEP):sigmoid() end,
  function(x) return x - x:mean(2, KEEP) end,
  function(x) return x:softmax(2) end,
  function(x) return x:rms_norm() end,
  function(x) return x:permute(1, 3, 4, 2):layer_norm():permute(1, 4, 2, 3) end,
  function(x) return neap.cat({ x:narrow(2, 3, x:size(2) - 2):sin(), x:narrow(2, 1, 2) }, 2) end,
  function(x) return x:pad(3, 1, 0):narrow(3, 1, x:size(3)) end,
  function(x) return x:roll(1, 4) + x:flip(1) end,
  function(x) return x + x[{ {}, {}, { 2, 2 } }] * x[{ {}, { 1, 1 } }] end,
  function(x) return x:reshape(#x, 2, -1):softmax(3):view(x.shape) end,
  function(x) return x:unflatten(2, 2, -1):transpose(2, 3):sin():reshape(x.shape) end,
  function(x) return x:flatten(1, 2):sin():view(x.shape) end,
  function(x) return x:transpose(3, 4):contiguous():view(x.shape) end,
  function(x) return x:clone():mul_(2):add_(x) end,
  function(x)
    local y = x * 1
    y[{ {}, { 2, x:size(2), 2 }, {}, { 1, x:size(4), 2 } }]:mul_(-1)
    return y
  end,
  function(x) return x:avg_pool2d(3, { stride = 1, padding = 1 }) end,
  function(x) return neap.dropout(x, 0.25) end,
}

local function random_network(seed, device)
  math.randomseed(seed)
  neap.seed(seed)
  local channels, parts, steps = 4 * math.random(2), {}, {}
  for i = 1, 3 do
    local size, groups = 2 * math.random(2) - 1, ({ 1, 1, 2, channels })[math.random(4)]
    local class = math.random(4) == 1 and nn.ConvTranspose2d or nn.Conv2d
    local conv = class(channels, channels, size, { padding = (size - 1) / 2, groups = groups })
    local norm, first, second = nn.BatchNorm2d(channels), math.random(#MOVES), math.random(#MOVES)
    parts[2 * i - 1], parts[2 * i] = conv, norm
    steps[i] = function(x) return MOVES[second](MOVES[first](conv(x), norm), norm) end
  end
  local model = nn.Sequential(parts):to(device):to "float64"
  local shape = { math.random(3), channels, math.random(2, 5), math.random(2, 6) }
  return function(x)
    model:zero_grad()
    local middle = steps[2](steps[1](x))
    local y = steps[3](middle)
    local loss = (y * x):sin():sum()
    loss:backward()
    local all = { y:flatten(), seed % 2 == 0 and middle:flatten() or loss:flatten() }
    for _, parameter in ipairs(model:parameters()) do
      all[#all + 1] = parameter.grad and parameter.grad:flatten()
    end
    return neap.cat(all):detach(), y:detach()
  end,
    neap.randn(shape, { device = device, dtype = "float64" })
end

local function check_networks(compile, device, count)
  for seed = 1, tonumber(os.getenv "NEAP_SPEC_COUNT") or count do
    local fn, x = random_network(seed, device)
    neap.seed(seed)
    local wanted, like = fn(x)
    neap.seed(seed)
    local got, y = compile(fn)(x)
    compare.tensors("network " .. seed, got, wanted, 1e-9)
    assert.equal(like:is_contiguous(), y:is_contiguous())
  end
end

local function block(width, groups)
  local function unit(size, parts)
    local options = { padding = (size - 1) / 2, groups = parts, bias = false }
    return nn.Sequential(nn.Conv2d(width, width, size, options), nn.BatchNorm2d(width))
  end
  local first = nn.Sequential(unit(3, 1), nn.ReLU(), nn.MaxPool2d(3, { stride = 1, padding = 1 }))
  local path = nn.Sequential(unit(1, 1), nn.SiLU(), unit(3, groups), nn.SiLU(), unit(1, 1))
  local model = nn.Sequential(first, path)
  return model,
    function(x)
      local function forward()
        local y = first(x)
        return (path(y) + y):tanh():mean { 3, 4 }
      end
      local y = neap.autocast("bfloat16", forward):to "float32"
      return y:detach(), neap.gradients(y:square():sum(), model:parameters())
    end
end

describe("a network of convolutions", function()
  it("compiles to the eager results", function() check_networks(neap.compile, "cpu", 40) end)

  it("has them in a plan for sm_90 too", function() check_networks(interpret, "cpu", 20) end)

  it("transposes only its input, and fuses each batch norm with what follows", function()
    local _, fn = block(32, 32)
    local x, passes = neap.zeros(16, 32, 32, 32), 0
    for _, row in ipairs(neap.explain(fn, { x }, { target = "sm_90" })) do
      passes = passes + (row.source and row.bytes / (2 * x:numel()) or 0)
    end
    -- A norm takes 3 passes forward and 5 backward; the rest are the input's cast and the residual's.
    assert(passes < 4 * 8 + 9, passes)
  end)
end)

describe("a network of convolutions #cuda", function()
  if not gpu.device then return pending(gpu.absent) end

  it("compiles to the eager results", function() check_networks(neap.compile, gpu.device, 6) end)

  it("has them at a larger size, as a graph, with or without timed engines", function()
    for _, case in ipairs { { 72, 72, true }, { 64, 1, false } } do
      local model, fn = block(case[1], case[2])
      model:to(gpu.device)
      local x = neap.randn({ 9, case[1], 65, 61 }, { device = gpu.device })
      local wanted, gradients = fn(x)
      local before, compiled = neap.deterministic(case[3]), neap.compile(fn)
      for _ = 1, 3 do
        local y, got = compiled(x)
        compare.tensors("y", y, wanted, 2 ^ -6)
        for i, gradient in ipairs(got) do
          compare.tensors("gradient " .. i, gradient, gradients[i], 2 ^ -4)
        end
      end
      neap.deterministic(before)
    end
  end)
end)
