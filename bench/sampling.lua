-- The processor time of drawing one token, with each kind of option and under a schema.
-- usage: luajit bench/sampling.lua [TOKENIZER]
local neap = require "neap"

local Sequence = require "neap.models.sequence"
local sampler = require "neap.models.sampler"

local TOKENS = 300
local read = Sequence.reader "bench"

---@param vocab integer
---@return Module
local function model_of(vocab)
  return neap.models.Llama { vocab = vocab, layers = 1, width = 8, heads = 2 }
end

---@param name string
---@param times number[] in seconds
local function report(name, times)
  local total = 0
  for _, time in ipairs(times) do
    total = total + time
  end
  table.sort(times)
  local mean, median, worst = total / #times, times[math.ceil(#times / 2)], times[#times]
  print(
    ("%-34s mean %6.3f  median %6.3f  worst %7.3f ms"):format(
      name,
      mean * 1e3,
      median * 1e3,
      worst * 1e3
    )
  )
end

---@param sequence neap.Sequence
---@param logits Tensor
---@param times number[] which gets one more
local function time_draw(sequence, logits, times)
  local start = os.clock()
  sampler.draw({ sequence }, logits)
  times[#times + 1] = os.clock() - start
end

for _, vocab in ipairs { 49152, 151936 } do
  local model, logits = model_of(vocab), neap.randn { 1, vocab } * 3
  for _, case in ipairs {
    { "greedy", {} },
    { "temperature", { temperature = 0.8 } },
    { "top_p", { top_p = 0.9 } },
    { "min_p", { min_p = 0.05 } },
    { "top_k, top_p", { top_k = 40, top_p = 0.9 } },
    { "top_p, penalties", { top_p = 0.9, repetition_penalty = 1.1, presence_penalty = 1 } },
    { "top_p, log_probs", { top_p = 0.9, log_probs = 5 } },
  } do
    local sequence, times = Sequence.new(read(model, case[2]), { 1 }, TOKENS), {}
    for _ = 1, TOKENS do
      time_draw(sequence, logits, times)
    end
    report(("%d, %s"):format(vocab, case[1]), times)
  end
end

local PERSON = [[{"type": "object", "required": ["name", "age", "born", "notes"], "properties": {
  "name": {"type": "string", "maxLength": 60}, "age": {"type": "integer", "minimum": 0, "maximum": 130},
  "born": {"type": "string", "format": "date"}, "notes": {"type": "array", "items": {"type": "string"}}}}]]
local DOCUMENT = [[{
  "name": "Augusta Ada King, Countess of Lovelace",
  "age": 36,
  "born": "1815-12-10",
  "notes": ["She wrote about \"the Analytical Engine\" in 1843.", "A language bears her name."]
}]]

-- The logits favour each token of the document in turn. The first pass finds no mask cached.
local tok = neap.tokenizer.load(arg[1] or "HuggingFaceTB/SmolLM2-135M-Instruct")
local model, ids = model_of(tok.size), tok:encode(DOCUMENT):totable()
local logits = neap.zeros { 1, tok.size }
local function follow(name, schema, wanted)
  local sequence, times =
    Sequence.new(read(model, { tokenizer = tok, schema = schema }), { 1 }, TOKENS), {}
  for _, id in ipairs(wanted) do
    logits:zero_()[{ 1, id }] = 1
    time_draw(sequence, logits, times)
  end
  assert(sequence:text() == tok:decode(wanted))
  report(("%d, %s"):format(tok.size, name), times)
end
follow("the tokenizer's tries", { const = 1 }, tok:encode("1"):totable())
for _, pass in ipairs { "first", "second" } do
  follow("a schema, " .. pass .. " pass", PERSON, ids)
  follow("any object, " .. pass .. " pass", { type = "object" }, ids)
end
