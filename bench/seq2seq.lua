-- The time of a greedy `generate` of 64 tokens with T5 or Whisper on the CPU, as one line of JSON.
--
--   luajit bench/seq2seq.lua NAME [q8_0]
--
-- T5 reads 64 tokens, and Whisper a window of noise. `first_ms` is a call for one token, which is
-- mostly the encoder. Times are the CPU's, so run it with NEAP_THREADS=1.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local SOURCE, NEW, ROUNDS = 64, 64, 4

local args = flags.read "<name> [<type>]"
local model = neap.models.load(args[1])
if args[2] then neap.quantize(model, args[2]) end
local input = model.transcribe and neap.randn(1, model.config.mels, 3000)
  or neap.randint(4, 1000, { 1, SOURCE })

---@param count integer of tokens
---@return number milliseconds of the quickest round
local function time(count)
  local best, options = math.huge, { max_tokens = count, min_tokens = count }
  options.language = model.transcribe and "en"
  for _ = 1, ROUNDS do
    local started = os.clock()
    model:generate(input, options)
    best = math.min(best, os.clock() - started)
  end
  return best * 1e3
end

local first, all = time(1), time(NEW)
local format = '{"model": "%s", "first_ms": %.0f, "all_ms": %.0f, "ms_per_token": %.2f}'
print(format:format(args[1], first, all, (all - first) / (NEW - 1)))
