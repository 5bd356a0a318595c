-- Makes the nth allocation of a training step fail, for every n. Each must give an error or do no
-- harm, leave no tensor behind, and let the next step work. It needs the core of `make sanitize`.
local ffi = require "ffi"
local neap = require "neap"

ffi.cdef "long neap_fail_allocation(long nth);"
local fail_allocation =
  ffi.load(package.searchpath("neap.core", package.cpath)).neap_fail_allocation

local nn = neap.nn

-- A step of a new model, so that its first gradients and optimizer state are among the allocations.
local function new_step()
  neap.seed(1)
  local embed, norm, project = nn.Embedding(11, 16), nn.LayerNorm(16), nn.Linear(16, 16)
  local parameters = nn.Sequential({ embed, norm, project }):parameters()
  local opt, ids = neap.optim.AdamW(parameters), neap.randint(1, 11, { 2, 6 })
  return function()
    local x = embed(ids)
    local mixed = neap.recompute(
      function(h) return project(neap.attention(h, h, h, { causal = true })) end,
      norm(x)
    )
    mixed[{ {}, 1 }]:mul_(2)
    local loss = neap.cross_entropy((x + mixed:gelu():dropout(0.1)):matmul_bt(embed.weight), ids)
    opt:zero_grad()
    loss:backward()
    neap.optim.clip_grad_norm(parameters, 1)
    opt:step()
    return loss
  end
end

-- Whether the step has as many as n allocations.
local function fails_cleanly(wrap, n, wanted)
  local step = wrap(new_step())
  fail_allocation(n)
  local ok, result = pcall(step)
  local was_reached = fail_allocation(0) == 0
  if ok then
    assert(result:item() == wanted, "the loss changed")
  else
    assert(result:find "out of %a* ?memory", result)
  end
  assert(step():item() > 0, "the next step gave no loss")
  return was_reached
end

local function live_bytes()
  for _ = 1, 3 do
    collectgarbage()
  end
  return neap.memory().live
end

for _, mode in ipairs { { "eager", function(fn) return fn end }, { "compiled", neap.compile } } do
  local name, wrap = unpack(mode)
  local wanted, n = wrap(new_step())():item(), 1
  while coroutine.wrap(fails_cleanly)(wrap, n, wanted) do
    n = n + 1
  end
  jit.flush() -- traces keep dead closures alive
  assert(live_bytes() == 0, "tensors were left behind")
  print(("%s step: each of %d allocations can fail"):format(name, n - 1))
end
