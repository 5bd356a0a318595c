-- models.classifier: from texts, pairs or pictures to labels with scores, as Transformers' pipelines
-- give them.
local check = require "neap.base.check"
local core = require "neap.core"
local hub = require "neap.io.hub"
local pipeline = require "neap.models.pipeline"
local rows = require "neap.models.pipeline.rows"

local classifier = {}

local TOKENS_A_PICTURE, TOP = 256, 5

---@class neap.Classifier
---@field model Module
---@field tokenizer BPE?
---@field preprocessor table?
---@field max_length integer?
---@field batch_tokens integer
---@overload fun(inputs: any, options: table?): table[]

---@alias neap.Label { label: string, score: number, text: string?, first: integer?, last: integer? }

---@type table<string, fun(logits: Tensor): Tensor>
local SCORES = {
  softmax = function(logits) return logits:softmax(-1) end,
  sigmoid = function(logits) return logits:sigmoid() end,
  raw = function(logits) return logits end,
}

---@param c table<string, any> the model's config
---@return string key of SCORES
local function usual_scores(c)
  if c.task == "token-classification" then return "softmax" end
  if c.problem_type == "regression" then return "raw" end
  local is_apart = c.problem_type == "multi_label_classification" or #c.labels == 1
  return is_apart and "sigmoid" or "softmax"
end

---@param model Module
---@param options table
---@param ... any the model's arguments
---@return table scores the best first, for each input or each token
---@return table ids of their labels
local function best_of(model, options, ...)
  local logits, count = pipeline.infer(model, model --[[@as function]], ...), #model.config.labels
  if logits:size(-1) ~= count then
    local format = "the head has %d outputs; give config.labels a name for each"
    check.fail("classify", format, logits:size(-1))
  elseif logits:ne(logits):any():item() then
    check.fail("classify", "the model gives NaN")
  end
  local scores = SCORES[options.scores or usual_scores(model.config)](logits:to "float32")
  local sorted, ids = scores:sort(-1, { descending = true })
  local top = model.config.task == "token-classification" and 1
    or math.min(options.top or TOP, count)
  return sorted:narrow(-1, 1, top):totable(), ids:narrow(-1, 1, top):totable()
end

---@param names string[]
---@param scores number[]
---@param ids integer[]
---@return neap.Label[]
local function labels_of(names, scores, ids)
  local labels = {}
  for i, id in ipairs(ids) do
    labels[i] = { label = names[id], score = scores[i] }
  end
  return labels
end

---Joins the tokens of one label that follow each other, unless a B- parts them. O is no label.
---@param names string[]
---@param scores number[][]
---@param ids integer[][]
---@param offsets integer[][]
---@param text string
---@return neap.Label[]
local function spans_of(names, scores, ids, offsets, text)
  local spans, open, count = {}, nil, 0
  for t, offset in ipairs(offsets) do
    local name = names[ids[t][1]]
    local label = name:match "^[BI]%-(.*)" or name
    if offset[2] >= offset[1] and offset[1] > 0 then
      if not open or open.label ~= label or name:find "^B%-" then
        open, count = { label = label, score = 0, first = offset[1] }, 0
        spans[#spans + 1] = label ~= "O" and open or nil
      end
      count = count + 1
      open.last, open.score = offset[2], open.score + (scores[t][1] - open.score) / count
    end
  end
  for _, span in ipairs(spans) do
    span.text = text:sub(span.first, span.last)
  end
  return spans
end

---@param self neap.Classifier
---@param texts any[]
---@param options table
---@return neap.Label[][]
local function classify_texts(self, texts, options)
  local model, results, seconds = self.model, {}, options.pairs
  local names, is_by_token = model.config.labels, model.config.task == "token-classification"
  for i = 1, #texts do
    rows.check_text("classify", "text " .. i, texts[i])
    if seconds then rows.check_text("classify", "pair " .. i, seconds[i]) end
  end
  local function row_of(i)
    local row = rows.encode(assert(self.tokenizer), texts[i], {
      pair = seconds and seconds[i],
      max_length = self.max_length + (is_by_token and 1 or 0),
      offsets = is_by_token or nil,
    })
    if #row.ids > self.max_length then -- cutting it would lose labels
      check.fail("classify", "text %d has over %d tokens; give it in parts", i, self.max_length)
    end
    return row.ids[1] and row or check.fail("classify", "text %d has no tokens", i)
  end
  rows.each_batch(#texts, row_of, self.batch_tokens, function(batch)
    local mark = core.mark()
    local scores, ids = best_of(model, options, rows.pad(model, batch))
    for i, row in ipairs(batch) do
      results[row.index] = row.offsets
          and spans_of(names, scores[i], ids[i], row.offsets, texts[row.index])
        or labels_of(names, scores[i], ids[i])
    end
    core.keep(mark)
  end)
  return results
end

---@param self neap.Classifier
---@param pictures any[]|Tensor
---@param options table
---@return neap.Label[][]
local function classify_pictures(self, pictures, options)
  local model, results = self.model, {}
  local step = math.ceil(self.batch_tokens / TOKENS_A_PICTURE)
  for first = 1, #pictures, step do
    local mark, batch = core.mark(), {}
    for i = first, math.min(first + step - 1, #pictures) do
      batch[#batch + 1] = pictures[i]
    end
    local pixels = assert(self.preprocessor)(batch):to(model:parameters()[1].device)
    local scores, ids = best_of(model, options, pixels)
    for i = 1, #batch do
      results[first + i - 1] = labels_of(model.config.labels, scores[i], ids[i])
    end
    core.keep(mark)
  end
  return results
end

---@param self neap.Classifier
---@param given any
---@param options table
---@return neap.Label[]|neap.Label[][]
local function classify(self, given, options)
  local is_many = type(given) == "table"
    or self.preprocessor and check.is_tensor(given) and given.ndim == 4
  local inputs, seconds = is_many and given or { given or false }, options.pairs
  local count = type(inputs) == "table" and pipeline.count("classify", "the inputs", inputs)
    or #inputs
  if options.scores and not SCORES[options.scores] then
    local format = "scores must be one of %s, not %s"
    check.fail("classify", format, check.key_list(SCORES), check.describe(options.scores))
  elseif options.top and self.model.config.task == "token-classification" then
    check.fail("classify", "a token classifier gives all its spans, and takes no top")
  elseif seconds and self.model.config.task ~= "text-classification" then
    check.fail("classify", "only a text classifier takes pairs")
  elseif type(seconds) == "table" and not is_many and not self.preprocessor then
    inputs, is_many = {}, true
    for i = 1, pipeline.count("classify", "pairs", seconds) do
      inputs[i] = given or false
    end
  elseif seconds then
    options.pairs = type(seconds) == "table" and seconds or { seconds }
    if pipeline.count("classify", "pairs", options.pairs) ~= count then
      check.fail("classify", "there are %d texts, and %d pairs", count, #options.pairs)
    end
  end
  local results = (self.preprocessor and classify_pictures or classify_texts)(self, inputs, options)
  return is_many and results or results[1]
end

local OPTIONS = { top = { "size" }, pairs = { "source" }, scores = { "string" } }

---@param source string|Module
---@param options table see `models.classifier`
---@return neap.Classifier
function classifier.new(source, options)
  local model = pipeline.load("classifier", source, "classification", options)
  local self, sees = { model = model, batch_tokens = options.batch_tokens }, model.tokens == nil
  for option in (sees and "tokenizer max_length" or "preprocessor"):gmatch "%S+" do
    local format = "a model of %s takes no %s"
    if options[option] then
      check.fail("classifier", format, sees and "pictures" or "texts", option)
    end
  end
  if not sees then
    self.tokenizer = pipeline.tokenizer("classifier", source, options)
    self.max_length =
      rows.max_length("classifier", model, options.max_length, self.tokenizer.max_length)
  elseif options.preprocessor or type(source) ~= "string" then
    self.preprocessor = options.preprocessor
      or check.fail("classifier", "give the model's preprocessor, from image.preprocessor")
  else
    local find, _, find_in_adapter = hub.open_model(source, options.revision, "config.json")
    local is_in_base = find_in_adapter and not find_in_adapter "preprocessor_config.json"
    local base = is_in_base and find("preprocessor_config.json", true):match "^.*/"
    local revision = not base and options.revision or nil
    self.preprocessor = require("neap.image").preprocessor(base or source, { revision = revision })
  end
  return pipeline.callable("classify", self, OPTIONS, classify)
end

return classifier
