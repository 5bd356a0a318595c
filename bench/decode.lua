-- The time for each generated token at batch 1, greedy, as one line of JSON.
--
--   luajit bench/decode.lua [qwen3|gpt2] [DEVICE]
--
-- The models have the shapes of Qwen3-0.6B and GPT-2, and random weights: bfloat16 on a GPU, and
-- float32 on the CPU. The prompt is 128 tokens and 256 are generated; the time is that of the whole
-- call, with the prompt, once the step is recorded. A step must read the weights and the cache once, and
-- `bandwidth_share` holds that rate to the device's own on a large copy or sum, whichever is faster.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local PROMPT, NEW, ROUNDS = 128, 256, 4

-- stylua: ignore
local MODELS = {
  qwen3 = { "Qwen3", { layers = 28, width = 1024, heads = 16, kv_heads = 8, head_dim = 128, hidden = 3072,
                       vocab = 151936 } },
  gpt2 = { "GPT2", { layers = 12, width = 768, heads = 12, vocab = 50257, context = 1024 } },
}

local args = flags.read "[<qwen3|gpt2>] [<device>]"
local name, device = args[1] or "qwen3", args[2] or neap.best_device()

---@param fn function
---@return number seconds of the quickest round
local function time(fn)
  local best = math.huge
  for _ = 1, ROUNDS do
    neap.synchronize()
    local started = neap.clock()
    fn()
    neap.synchronize()
    best = math.min(best, neap.clock() - started)
  end
  return best
end

---@return number bytes moved in a second
local function memory_rate()
  local from, to =
    neap.ones({ 2 ^ 27 }, { device = device }), neap.ones({ 2 ^ 27 }, { device = device })
  local copy, sum = time(function() to:copy_(from) end), time(function() from:sum() end)
  return 4 * #from * math.max(2 / copy, 1 / sum)
end

local class, config = unpack(MODELS[name])
config.device, config.dtype = device, device == "cpu" and "float32" or "bfloat16"
local model = neap.models[class](config):eval()
local prompt = neap.randint(1, config.vocab, { PROMPT })

local attention = model.blocks[1].attention
local elements = 2 * config.layers * attention.kv_heads * attention.head_dim * (PROMPT + NEW / 2)
for _, parameter in ipairs(model:parameters()) do
  elements = elements + parameter:numel()
end
local bytes = elements * (device == "cpu" and 4 or 2)

local seconds = time(function() model:generate(prompt, { max_tokens = NEW }) end) / NEW
local start = time(function() model:to(device):generate(prompt, { max_tokens = 2 }) end) -- records anew
print(
  ('{"model": "%s", "device": "%s", "ms_per_token": %.3f, "ms_to_second_token": %.1f, "gb_per_s": %.1f, "bandwidth_share": %.3f}'):format(
    name,
    neap.device_name(device),
    seconds * 1e3,
    start * 1e3,
    bytes / seconds / 1e9,
    bytes / seconds / memory_rate()
  )
)
