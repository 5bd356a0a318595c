-- The time for each generated token, as one line of JSON.
--
--   luajit bench/decode.lua [qwen3|gpt2] [DEVICE] [--brief]
--
-- The models have the shapes of Qwen3-0.6B and GPT-2, and random weights: bfloat16 on a GPU, and
-- float32 on the CPU. The prompt is 128 tokens and 256 are generated, once the step is recorded.
-- `ms_per_token` is for the whole greedy call at batch 1, with the prompt. A step must read the weights
-- and the cache once, and `bandwidth_share` holds that rate to the device's own on a large copy or
-- sum, whichever is faster. On a GPU, unless --brief, `step_ms` gives a step without the prompt: at
-- other batches, with top_p, in a session, in the server's engine and after a long prompt.
local neap = require "neap"

local Engine = require "neap.models.engine"
local flags = require "neap.tools.cli.flags"
local json = require "neap.io.json"

local PROMPT, LONG_PROMPT, NEW, ROUNDS = 128, 8000, 256, 3

-- stylua: ignore
local MODELS = {
  qwen3 = { "Qwen3", { layers = 28, width = 1024, heads = 16, kv_heads = 8, head_dim = 128, hidden = 3072,
                       vocab = 151936 } },
  gpt2 = { "GPT2", { layers = 12, width = 768, heads = 12, vocab = 50257, context = 1024 } },
}

local args = flags.read "[<qwen3|gpt2>] [<device>] [--brief]"
local name, device = args[1] or "qwen3", args[2] or neap.best_device()

---@param fn function
---@param rounds integer?
---@return number seconds of the quickest round
local function time(fn, rounds)
  local best = math.huge
  for _ = 1, rounds or ROUNDS + 1 do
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
local model, rate = neap.models[class](config):eval(), memory_rate()

---@param prompt integer its tokens
---@return number bytes that a step reads at batch 1, on average
local function bytes_after(prompt)
  local attention = model.blocks[1].attention
  local elements = 2 * config.layers * attention.kv_heads * attention.head_dim * (prompt + NEW / 2)
  for _, parameter in ipairs(model:parameters()) do
    elements = elements + parameter:numel()
  end
  return elements * (device == "cpu" and 4 or 2)
end

---@param ... integer
---@return Tensor
local function random_ids(...) return neap.randint(1, config.vocab, { ... }) end

---@param x number
---@return number
local function rounded(x) return tonumber(("%.3f"):format(x)) or x end

---Times the steps of a call from its eighth draw on, so without its prompt and any recording.
---@param call fun()
---@return number milliseconds of each
local function step_time(call)
  local sampler, times, best = require "neap.models.sampler", {}, math.huge
  local draw = sampler.draw
  local function timed(...)
    times[#times + 1] = neap.clock()
    return draw(...)
  end
  sampler.draw = timed
  for _ = 1, 2 do
    call()
    best, times = math.min(best, (times[#times] - times[#times - NEW + 8]) / (NEW - 8)), {}
  end
  sampler.draw = draw
  return rounded(best * 1e3)
end

---@param writer Module|neap.Conversation
---@param prompt Tensor
---@param top_p number?
---@return number
local function generating(writer, prompt, top_p)
  return step_time(function() writer:generate(prompt, { max_tokens = NEW, top_p = top_p }) end)
end

---@param rows integer
---@return number
local function serving(rows)
  local engine = Engine.new(model, { capacity = rows * (PROMPT + NEW), chunk = rows * PROMPT })
  local prompts = random_ids(rows, PROMPT)
  return step_time(function()
    for row = 1, rows do
      engine:add(prompts[row], { max_tokens = NEW })
    end
    repeat
    until not engine:step()
  end)
end

---@return table<string, number>
local function steps()
  local ms = {}
  for _, rows in ipairs { 1, 8, 64 } do
    ms["batch_" .. rows] = generating(model, random_ids(rows, PROMPT))
    ms["top_p_" .. rows] = rows ~= 8 and generating(model, random_ids(rows, PROMPT), 0.9) or nil
  end
  ms.session, ms.engine_8 =
    generating(model:session { reserve = 8192 }, random_ids(PROMPT)), serving(8)
  ms.long = not config.context and generating(model, random_ids(LONG_PROMPT)) or nil
  return ms
end

local prompt = random_ids(PROMPT)
local seconds = time(function() model:generate(prompt, { max_tokens = NEW }) end) / NEW
local figures = { model = name, device = neap.device_name(device) }
figures.ms_per_token, figures.gb_per_s =
  rounded(seconds * 1e3), rounded(bytes_after(PROMPT) / seconds / 1e9)
figures.bandwidth_share = rounded(bytes_after(PROMPT) / seconds / rate)
local function record_anew() model:to(device):generate(prompt, { max_tokens = 2 }) end
figures.ms_to_second_token = rounded(time(record_anew, 2) * 1e3)
if device ~= "cpu" and not args.brief then
  local ms = steps()
  figures.step_ms, figures.batch_8_ratio = ms, rounded(ms.batch_8 / ms.batch_1)
  figures.step_share = rounded(bytes_after(PROMPT) / ms.batch_1 * 1e3 / rate)
  figures.long_share = ms.long and rounded(bytes_after(LONG_PROMPT) / ms.long * 1e3 / rate)
  for _, rows in ipairs { 1, 64 } do
    figures["top_p_adds_" .. rows] = rounded(ms["top_p_" .. rows] / ms["batch_" .. rows] - 1)
  end
end
print((json.encode(figures):gsub("%s+", " ")))
