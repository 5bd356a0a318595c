-- usage: [BATCHES="1 2 8 16"] luajit bench/gemv.lua [--device NAME] [0.6b|8b] [TYPE...]
-- A decoding step on a GPU, by batch and by the type of the weights: bfloat16, or one of `quantize`.
-- The models have the sizes of Qwen3-0.6B and Llama-3-8B, and random weights. A step's time is that of
-- the last half of 256 greedy tokens after 128. Its rate counts the matrices and the cache.
local neap = require "neap"

local flags = require "neap.tools.cli.flags"
local quantized = require "neap.ops.quantized"

local PROMPT, NEW, ROUNDS = 128, 256, 3

-- stylua: ignore
local MODELS = {
  ["0.6b"] = { "Qwen3", { layers = 28, width = 1024, heads = 16, kv_heads = 8, head_dim = 128, hidden = 3072,
                          vocab = 151936 } },
  ["8b"] = { "Llama", { layers = 32, width = 4096, heads = 32, kv_heads = 8, head_dim = 128, hidden = 14336,
                        vocab = 128256, tied = false } },
}

-- Rounding a whole model takes minutes, so each matrix repeats a few rounded rows.
local round = quantized.round
function quantized.round(x, type) ---@diagnostic disable-line: duplicate-set-field
  local some = round(x:narrow(1, 1, 16), type).data
  return {
    type = type,
    data = some:index_select(1, neap.randint(1, 16, { #x }, { device = x.device })),
  }
end

---@param model Module
---@param prompts Tensor[]
---@param count integer
---@return number seconds of the quickest round
local function time(model, prompts, count)
  local best = math.huge
  for _ = 1, ROUNDS do
    local started = neap.clock()
    model:generate(prompts, { max_tokens = count })
    best = math.min(best, neap.clock() - started)
  end
  return best
end

---@param model Module
---@return integer bytes that a step reads, which leaves out a table that is only looked up
local function weight_bytes(model)
  local bytes = 0
  for name, x in pairs(model:state_dict()) do
    local is_read = not (model.head and name:find "^tokens")
    bytes = bytes + (is_read and x:numel() * (x.dtype == "uint8" and 1 or 2) or 0)
  end
  return bytes
end

local args = flags.read("[--device NAME] [<model>] [<type>]...", nil, true)
local class, config = unpack(MODELS[args[1] or "0.6b"])
config.device, config.dtype = args.device or "cuda", "bfloat16"
print(("%-10s%6s%10s%8s"):format("weights", "batch", "ms a step", "GB/s"))
for type in (args[2] and table.concat(args, " ", 2) or "bfloat16 q4_k_m"):gmatch "%S+" do
  local model = neap.models[class](config):eval()
  if type ~= "bfloat16" then neap.quantize(model, type) end
  for batch in (os.getenv "BATCHES" or "1 2 8 16"):gmatch "%d+" do
    local prompts = {}
    for i = 1, batch do
      prompts[i] = neap.randint(1, config.vocab, { PROMPT })
    end
    local seconds = (time(model, prompts, NEW) - time(model, prompts, NEW / 2 + 1)) / (NEW / 2 - 1)
    local cache = 4
      * batch
      * config.layers
      * config.kv_heads
      * config.head_dim
      * (PROMPT + NEW * 3 / 4)
    print(
      ("%-10s%6d%10.3f%8.0f"):format(
        type,
        batch,
        seconds * 1e3,
        (weight_bytes(model) + cache) / seconds / 1e9
      )
    )
    io.flush()
  end
  collectgarbage()
end
