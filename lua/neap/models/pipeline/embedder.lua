-- models.embedder: from texts to vectors, as sentence-transformers makes them.
local check = require "neap.base.check"
local core = require "neap.core"
local neap = require "neap.ops"
local pipeline = require "neap.models.pipeline"
local pooling = require "neap.models.pooling"
local pooling_of = require("neap.models.vectors").pooling_of
local rows = require "neap.models.pipeline.rows"
local utf8 = require "neap.base.utf8"

local embedder = {}

---@class neap.Embedder
---@field model Module
---@field tokenizer BPE
---@field max_length integer
---@field batch_tokens integer
---@overload fun(texts: string|string[], options: table?): Tensor

---@param own Module a Pooling
---@param options { prompt: string?, prompt_name: string? }
---@return string
local function prompt_of(own, options)
  if options.prompt then
    if options.prompt_name then check.fail("embed", "give prompt or prompt_name, not both") end
    return rows.check_text("embed", "the prompt", options.prompt)
  end
  local name, prompts = options.prompt_name or own.prompt_name, own.prompts or {}
  if name and not prompts[name] then
    local format = "the model has no prompt named %s; it has %s"
    check.fail("embed", format, check.describe(name), check.key_list(prompts))
  end
  return prompts[name] or ""
end

---@param text string
---@return string
local function lower(text)
  local unicode = require "neap.tokenizer.jinja.unicode"
  return (text:gsub(utf8.CHARACTER, function(each) return unicode.lower(each, each, 1) end))
end

---Gives the function that makes a text's row, behind the prompt.
---@param self neap.Embedder
---@param options { prompt: string?, prompt_name: string? }
---@param max_length integer
---@return fun(text: string): neap.Row
function embedder.reader(self, options, max_length)
  local own, limits = pooling_of(self.model), { max_length = max_length }
  local function encode(text)
    return rows.encode(self.tokenizer, own.lowercase and lower(text) or text, limits)
  end
  local prompt, unpooled = prompt_of(own, options), nil
  if prompt ~= "" and own.include_prompt == false then -- all but the token that ends every text
    local ids, bare = encode(prompt).ids, encode("").ids
    unpooled = #ids - (ids[#ids] == bare[#bare] and 1 or 0)
  end
  return function(text)
    local row = encode(prompt .. text)
    row.unpooled = unpooled
    return row
  end
end

---@param model Module
---@param batch neap.Row[]
---@return Tensor
local function vectors_of(model, batch) return model:embed(rows.pad(model, batch)):to "float32" end

---@param self neap.Embedder
---@param batch neap.Row[]
---@return Tensor float32 [B, C]
function embedder.run(self, batch) return pipeline.infer(self.model, vectors_of, self.model, batch) end

---@param self neap.Embedder
---@return Tensor float32 [1, C] of no particular text
function embedder.probe(self) return embedder.run(self, { { ids = { 1 } } }) end

---Vectors of length 1 have that length again once they are cut.
---@param self neap.Embedder
---@param vectors Tensor [..., C]
---@param options { dimensions: integer?, normalize: boolean? }
---@return Tensor
function embedder.shorten(self, vectors, options)
  local count, width = options.dimensions, vectors:size(-1)
  if count and count > width then
    check.fail("embed", "dimensions is %.14g, and the model's vectors have %d", count, width)
  end
  vectors = count and vectors:narrow(-1, 1, count) or vectors
  local is_unit = options.normalize or count and (self.model.pooling or {}).normalize
  return is_unit and pooling.normalize(vectors) or vectors
end

---@param vector Tensor
---@return number[] values which JSON can hold
function embedder.values(vector)
  local values = vector:totable()
  for _, value in ipairs(values) do
    if value - value ~= 0 then check.fail("embed", "the model gives NaN or an infinity") end
  end
  return values
end

---@param values number[] of float32, which nine digits give exactly
---@return string
function embedder.as_json(values)
  local digits = {}
  for i, value in ipairs(values) do
    digits[i] = ("%.9g"):format(value)
  end
  return "[" .. table.concat(digits, ",") .. "]"
end

---@param self neap.Embedder
---@param texts any
---@param options table
---@return Tensor
local function embed(self, texts, options)
  if type(texts) == "string" then return embed(self, { texts }, options)[1] end
  if type(texts) ~= "table" then
    check.fail("embed", "needs a text or a list of them, not %s", check.describe(texts))
  end
  local count, row_of =
    pipeline.count("embed", "the texts", texts), embedder.reader(self, options, self.max_length)
  for i = 1, count do
    rows.check_text("embed", "text " .. i, texts[i])
  end
  if count == 0 then
    return embedder.shorten(self, embedder.probe(self), options):narrow(1, 1, 0)
  end
  local all ---@type Tensor
  rows.each_batch(
    count,
    function(i)
      local row = row_of(texts[i])
      return row.ids[1] and row or check.fail("embed", "text %d has no tokens", i)
    end,
    self.batch_tokens,
    function(batch)
      local mark, places = core.mark(), {}
      local vectors = embedder.shorten(self, embedder.run(self, batch), options)
      for i, row in ipairs(batch) do
        places[i] = row.index
      end
      all = all or neap.zeros({ count, vectors:size(2) }, { device = vectors.device })
      all[neap.tensor(places, { dtype = "int64", device = all.device })] = vectors
      core.keep(mark, all)
    end
  )
  return all
end

local OPTIONS = {
  prompt = { "string" },
  prompt_name = { "string" },
  dimensions = { "size" },
  normalize = false,
}

---@param source string|Module
---@param options table see `models.embedder`
---@return neap.Embedder
function embedder.new(source, options)
  local model = pipeline.load("embedder", source, "feature-extraction", options)
  local tok = pipeline.tokenizer("embedder", source, options)
  local usual = pooling_of(model).max_length or tok.max_length
  return pipeline.callable("embed", {
    model = model,
    tokenizer = tok,
    max_length = rows.max_length("embedder", model, options.max_length, usual),
    batch_tokens = options.batch_tokens,
  }, OPTIONS, embed)
end

return embedder
