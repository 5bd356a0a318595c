-- Quantised weights and the GEMV template on a GPU, against the CPU's expansion in float64.
local Client = require "spec.support.http_client"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local gpu = require "spec.support.gpu"
local neap = require "neap"
local process = require "spec.support.process"
local quantized = require "neap.ops.quantized"
local random_part = require "spec.support.random_part"
local report = require "neap.tools.cli.report"
local small = require "spec.support.small_server"

local TYPES = "q8_0 q4_0 q4_1 q5_0 q5_1 q4_k q5_k q6_k f32 f16 bf16"

-- On the CPU, where these are rehearsed, x is rounded to 8 bits.
local LIMITS = {
  float32 = gpu.device == "cpu" and 0.02 or 1e-5,
  float16 = gpu.device == "cpu" and 0.02 or 2e-3,
  bfloat16 = 0.02,
}

local function is_near(wanted, got, limit, what)
  wanted, got = wanted:to "cpu":to "float64", got:to "cpu":to "float64"
  local off = ((got - wanted):abs():max() / wanted:abs():max()):item()
  assert(off <= limit, ("%s is off by %g"):format(what or "it", off))
end

---Holds `linear(before(x))` to float64, on the first call and in a graph.
local function compare(weight, rows, dtype, wrap, before)
  neap.scope(function()
    local there, bias = weight:to(gpu.device), neap.randn({ #weight }, { dtype = dtype })
    local exact = (neap.is_tensor(weight) and weight or weight:dequantize()):to "float64"
    local function product(x, b) return neap.linear(before and before(x) or x, there, b) end
    product = wrap and wrap(product) or product
    for _ = 1, wrap and 3 or 1 do
      local x = (neap.randn(rows, weight:size(2)) / 8):to(dtype)
      local wanted = neap.linear((before and before(x) or x):to "float64", exact, bias:to "float64")
      local got = product(x:to(gpu.device), bias:to(gpu.device))
      assert.equal(dtype, got.dtype)
      is_near(
        wanted,
        got,
        LIMITS[dtype],
        ("%s by %d rows of %s"):format(
          weight.type or table.concat(weight.shape, " x "),
          rows,
          dtype
        )
      )
    end
  end)
end

local function stacked(width, types)
  local parts = {}
  for name in (types or TYPES):gmatch "%S+" do
    parts[#parts + 1] = random_part(name, 36, width)
    parts[#parts].interleaved = #parts % 2 == 0 and 12 or nil
  end
  return quantized.new(parts)
end

local function llama()
  return neap.models
    .Llama { vocab = 50, layers = 2, width = 256, heads = 4, kv_heads = 2, hidden = 96, context = 64 }
    :eval()
end

describe("a quantised weight #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  before_each(function() neap.seed(1) end)

  for name in TYPES:gmatch "%S+" do
    local values = quantized.types[name].values

    it(
      "of " .. name .. " expands to the CPU's bits, and multiplies as its expansion does",
      function()
        for _, width in
          ipairs(values == 1 and { 141, 2600 } or { values, 11 * math.max(values, 224) })
        do
          local weight = quantized.new { random_part(name, 43, width) }
          local there = weight:to(gpu.device)
          assert.equal(neap.ones(1):to(gpu.device).device, there.device)
          for _, dtype in ipairs { "float32", "bfloat16", "float16" } do
            assert(
              weight:dequantize(dtype):to_bytes() == there:dequantize(dtype):to "cpu":to_bytes()
            )
            for _, rows in ipairs { 1, 7, 19, 70 } do
              compare(weight, rows, dtype)
            end
          end
          expect.close(
            neap.embedding({ 43, 2 }, weight),
            neap.embedding({ 43, 2 }, there):to "cpu",
            0
          )
        end
      end
    )
  end

  for dtype, rows in pairs { float32 = 3, float16 = 16, bfloat16 = 1 } do
    it("has parts of every type, in one launch, in " .. dtype, function()
      local weight = stacked(1280)
      compare(stacked(1280, "q8_0 q6_k q4_1 q5_k"), rows, dtype)
      compare(weight, 70, dtype)
      compare(weight, rows, dtype, neap.compile, neap.rms_norm)
    end)
  end

  it("scales each run once for one or two rows", function()
    compare(stacked(768, "q4_0 q4_1 q5_0 q5_1 q4_k q5_k q6_k"), 2, "bfloat16", neap.compile)
    compare(stacked(352, "q8_0 q4_1"), 1, "float16", neap.compile)
  end)

  for _, case in ipairs {
    { "q4_k", 19001, 2304, 1 },
    { "q6_k", 300, 14336, 9 },
    { "q5_0", 40001, 96, 5 },
    { "bf16", 20003, 1032, 8 },
    { "bf16", 100, 3072, 11 },
  } do
    local name, length, width, rows = unpack(case)
    it(("goes round its stages: %s, %d x %d by %d"):format(unpack(case)), function()
      local some = random_part(name, 64, width)
      local data = some.data:index_select(1, neap.randint(1, 64, { length }))
      local weight = quantized.new { { type = name, data = data } }
      compare(
        name == "bf16" and weight:dequantize "bfloat16" or weight,
        rows,
        "bfloat16",
        neap.compile,
        neap.silu
      )
    end)
  end

  it("pairs the halves of a weight in an epilogue", function()
    local function tall(name, rows, width)
      local some = random_part(name, 64, width).data:index_select(1, neap.randint(1, 64, { rows }))
      return { type = name, data = some:to(gpu.device) }
    end
    for rows, parts in pairs {
      [1] = { tall("q6_k", 9000, 768), tall("q6_k", 9000, 768) },
      [5] = { tall("q5_0", 48, 96) },
    } do
      local weight = quantized.new(parts)
      local function gated(x) return neap.swiglu(neap.linear(x, weight):chunk(2, -1)) end
      local x = neap.randn({ rows, weight:size(2) }, { dtype = "bfloat16", device = gpu.device })
      is_near(gated(x), neap.compile(gated)(x), 0.03)
    end
  end)

  it("keeps a NaN to its own row", function()
    local weight = quantized.new({ random_part("q4_0", 20, 96) }):to(gpu.device)
    local x = neap.randn({ 3, 96 }, { dtype = "bfloat16" })
    x[{ 2, 1 }] = 0 / 0
    assert.same({ 0, 20, 0 }, neap.linear(x:to(gpu.device), weight):isnan():sum(2):totable())
  end)

  it("is rounded as on the CPU, saved, loaded and generated from", function()
    local model, folder = llama(), files.make_folder()
    local path = folder .. "model.gguf"
    finally(function() files.remove_folder(folder) end)
    neap.seed(1)
    local there = neap.quantize(llama():to(gpu.device), "q4_k_m")
    local state = there:state_dict()
    for name, x in pairs(neap.quantize(model, "q4_k_m"):state_dict()) do
      assert(x:to_bytes() == state[name]:to "cpu":to_bytes(), name)
    end
    neap.models.save(path, there)
    local loaded, ids = neap.models.load(path, { device = gpu.device }), neap.arange(1, 9)
    assert.equal(there.tokens.weight.type, loaded.tokens.weight.type)
    assert.equal(
      there.tokens.weight.device,
      neap.load(path, { device = gpu.device })["token_embd.weight"].device
    )
    local exact = neap.dequantize(model)
    local wanted = exact(ids:unsqueeze(1))
    is_near(wanted, loaded(ids:unsqueeze(1):to(gpu.device)), 10 * LIMITS.float32)
    local greedy = exact:generate(ids, { max_tokens = 6 }):totable()
    assert.same(greedy, loaded:generate(ids, { max_tokens = 6 }):totable())
    assert.same(greedy, loaded:session():generate(ids, { max_tokens = 6 }):totable())
    is_near(wanted, loaded:to "bfloat16"(ids:unsqueeze(1):to(gpu.device)), 0.05)
  end)

  it("serves the commands from a GGUF file, with its blocks kept", function()
    local folder = files.make_folder()
    finally(function() files.remove_folder(folder) end)
    local path = folder .. "model.gguf"
    neap.models.save(path, neap.quantize(small.model(), "q8_0"), { tokenizer = small.tok })
    local model = require("neap.tools.cli.writing").load({ model = path }, gpu.device)
    assert.equal("q8_0", model.tokens.weight.type)
    local ids = small.tok:chat(
      { { role = "user", content = "to be" } },
      { add_generation_prompt = true }
    )
    local wanted = small.tok:decode(
      model:session():generate(ids, { max_tokens = 5 }),
      { skip_special_tokens = true }
    )
    small.serving(model, {}, function(server)
      local body = { prompt = (ids - 1):totable(), max_tokens = 5, temperature = 0 }
      assert.equal(wanted, Client.ask(server, "/v1/completions", body).body.choices[1].text)
    end)
    local line =
      'echo "to be" | bin/neap chat --model "$1" --device "$2" --temperature 0 --tokens 5'
    local output, status = process.shell(line, path, gpu.device)
    assert(status == 0 and output:find(report.printable(wanted), 1, true) == 1, output)
  end)

  it("passes gradients, so that LoRA trains on it", function()
    local weight = stacked(256)
    local there, g = weight:to(gpu.device), neap.randn(5, #weight)
    local x = neap.randn({ 5, 256 }, { device = gpu.device, requires_grad = true })
    local grad = neap.gradients(neap.linear(x, there), { x }, { upstream = g:to(gpu.device) })[1]
    is_near(g:matmul(weight:dequantize()), grad, 1e-5)
    local model = neap.lora.attach(neap.quantize(llama(), "q4_k_m"):to(gpu.device))
    local opt, ids =
      neap.optim.AdamW(model:parameters(), { lr = 0.01 }),
      neap.randint(1, 50, { 4, 21 }):to(gpu.device)
    local function loss_of()
      return neap.cross_entropy(model(ids:narrow(2, 1, 20)), ids:narrow(2, 2, 20))
    end
    local step = neap.compile(function()
      local loss = neap.autocast("bfloat16", loss_of)
      opt:zero_grad()
      loss:backward()
      opt:step()
      return loss:detach()
    end)
    local first = step():item()
    for _ = 1, 10 do
      step()
    end
    assert.is_true(step():item() < 0.9 * first)
  end)
end)
