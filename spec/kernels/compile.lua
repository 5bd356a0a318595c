-- Has NVRTC compile every generated kernel of the zoo at its full sizes, and those of some random
-- programs, for two generations of cards. It needs no GPU. MODELS picks some of the zoo.
local neap = require "neap" -- first, as it sets the paths

local interpret = require "spec.support.interpret"
local program = require "spec.support.program"
local quantized = require "neap.ops.quantized"
local sources_of = require("neap.compile.codegen.launches").sources

local precompile = require("neap.core").precompile

local function step_of(precision, model, inputs, make_update)
  local parameters = model:parameters()
  local opt = neap.optim.AdamW(parameters)
  local update = make_update and make_update(parameters)
    or function()
      neap.optim.clip_grad_norm(parameters, 1)
      opt:step()
    end
  return function()
    model:zero_grad()
    local loss = neap.autocast(precision, model, unpack(inputs))
    loss:backward()
    update()
    return loss:detach()
  end
end

local models = dofile "bench/zoo/models.lua"
for name in (os.getenv "MODELS" or "modern packed moe vit resnet50 mlp lstm"):gmatch "%S+" do
  neap.scope(function()
    local step = step_of("bfloat16", models[name](false, "cpu"))
    for _, capability in ipairs { 90, name == "mlp" and 80 or nil } do
      local sources = sources_of(neap.explain(step, {}, { target = "sm_" .. capability }))
      assert(#sources > 0, name .. " has no generated kernels")
      precompile(capability, sources)
      print(("%s: %d kernels for sm_%d"):format(name, #sources, capability))
    end
  end)
  collectgarbage()
end

neap.scope(function()
  local step = step_of("float8", models.modern(false, "cpu"))
  local sources = sources_of(neap.explain(step, {}, { target = "sm_90" }))
  precompile(90, sources)
  print(("modern in float8: %d kernels for sm_90"):format(#sources))
end)

neap.scope(function()
  local head, x = neap.nn.Linear(64, 4104), neap.zeros(2400, 64)
  local targets = neap.ones(2400, { dtype = "int64" })
  local function step() neap.cross_entropy(neap.autocast("bfloat16", head, x), targets):backward() end
  local sources = sources_of(neap.explain(step, {}, { target = "sm_90" }))
  assert(table.concat(sources):find "odds", "the loss is not in its GEMM")
  precompile(90, sources)
  print(("cross-entropy: %d kernels for sm_90"):format(#sources))
end)

-- Attention's template, in each kind of form.
local function attend(x, slope)
  local at = neap.arange(1, x:size(3))
  local bias = slope * (at:unsqueeze(2) - at)
  local y = neap.attention(x, x, x, { mask = bias, dropout = 0.1, window = 9 })
  y = y + neap.attention(x, x, x, { mask = bias:lt(3), softcap = 9, documents = at })
  y:sum():backward()
end
for capability, kind in pairs { [80] = "bfloat16", [90] = "float16" } do
  local x = neap.zeros(
    { 1, 2, 99, capability == 90 and 256 or 64 },
    { dtype = kind, requires_grad = true }
  )
  local arguments = { x, neap.ones(1, { requires_grad = true }) }
  local sources = sources_of(neap.explain(attend, arguments, { target = "sm_" .. capability }))
  precompile(capability, sources)
  print(("attention: %d kernels for sm_%d"):format(#sources, capability))
end

-- The GEMV template, with each type of weight, on each kind of card and with and without mma.
local parts = {}
for type in pairs(quantized.types) do
  parts[#parts + 1] = quantized.round(neap.zeros(8, 1280), type)
end
local weight = quantized.new(parts)
local function project(x) return neap.linear(x:rms_norm(), weight) end
for capability, kind in pairs { [75] = "float16", [80] = "float16", [90] = "bfloat16" } do
  local x = neap.zeros({ capability == 75 and 2 or 16, 1280 }, { dtype = kind })
  local sources = sources_of(neap.explain(project, { x }, { target = "sm_" .. capability }))
  precompile(capability, sources)
  print(("GEMV: %d kernels for sm_%d"):format(#sources, capability))
end

-- The thin GEMM, with rows that are not aligned and with the folds of a bias's gradient.
for rows, width in pairs { [17] = 33, [128] = 650 } do
  local cell, x, sources = neap.nn.GRU(8, width), neap.zeros(2, rows, 8), {}
  local function run() neap.autocast("float16", cell, x):sum():backward() end
  for _, source in ipairs(sources_of(neap.explain(run, {}, { target = "sm_90" }))) do
    sources[#sources + 1] = source:find "ThinGemm<" and source or nil
  end
  assert(sources[1], "a GRU has no thin GEMM")
  precompile(90, sources)
  print(("GRU of %d: %d thin GEMMs for sm_90"):format(width, #sources))
end

-- A decoding step's template, with the most heads that a block takes.
for capability, width in pairs { [75] = 128, [80] = 256, [90] = 64 } do
  local config = { vocab = 8, layers = 1, width = 8, heads = 8, kv_heads = 1, head_dim = width }
  local model = neap.models.Qwen3(config):to("float16"):eval()
  local batch = { rows = 2, capacity = 8, device = "cpu", is_ragged = true }
  local cache, ids = require("neap.models.cache").new(model, batch), neap.arange(1, 2)
  neap.no_grad(function()
    cache:start({ ids, ids }, 2)
    local plan = neap.explain(
      cache.advance,
      { cache, ids:unsqueeze(2) },
      { target = "sm_" .. capability }
    )
    precompile(capability, sources_of(plan))
    print(("decoding: %d kernels for sm_%d"):format(#sources_of(plan), capability))
  end)
end

local launches = {}
local function note(steps)
  for _, s in ipairs(steps) do
    launches[#launches + 1] = s
  end
end
for seed = 1, 6 do
  local written = program.write(program.wide, seed)
  if written then program.run(written, "cpu", function(fn) return interpret(fn, 2, note) end) end
end
precompile(90, sources_of(launches))
print(("random programs: %d kernels for sm_90"):format(#sources_of(launches)))
