-- One request for embeddings: its inputs become rows, the rows vectors, and those its answer.
local Answer = require "neap.serve.answer"
local base64 = require "neap.serve.base64"
local embedder = require "neap.models.pipeline.embedder"
local ffi = require "ffi"
local json = require "neap.io.json"
local order = require "neap.serve.order"
local problem = require "neap.serve.problem"
local rows = require "neap.models.pipeline.rows"

local MOST_INPUTS, MOST_TOKENS = 2048, 300000 -- as OpenAI has them

---@class neap.Embedding
---@field exchange neap.Exchange
---@field given table<string, any>
---@field served neap.Served
---@field inputs any[]? until all have been read
---@field rows neap.Row[] that wait for the model, with the shortest last once all have been read
---@field entries string[] JSON, by the index of each input
---@field counts { prompt: integer, drawn: integer }
---@field failure any
---@field is_over boolean?
local Embedding = {}
Embedding.__index = Embedding

---@param exchange neap.Exchange
---@param given table<string, any> see `fields.read`
---@param served neap.Served
---@return neap.Embedding
function Embedding.new(exchange, given, served)
  local input = given.input
  local is_batch = json.is_list(input) and input[1] ~= nil and type(input[1]) ~= "number"
  if is_batch and #input > MOST_INPUTS then
    local message = "the request has %d inputs, and the limit is %d"
    problem.raise("invalid_value", "input", message, #input, MOST_INPUTS)
  elseif (given.dimensions or 0) > (served.dimensions or 0) then
    local message = "dimensions is %.14g, and the model's vectors have %d"
    problem.raise("invalid_value", "dimensions", message, given.dimensions, served.dimensions)
  end
  given.input = nil
  return setmetatable({
    exchange = exchange,
    given = given,
    served = served,
    inputs = is_batch and input or { input },
    rows = {},
    entries = {},
    counts = { prompt = 0, drawn = 0 },
  }, Embedding)
end

---@param input any
---@param name string for a message
---@param served neap.Served
---@param row_of fun(text: string): neap.Row which keeps one token more than the context
---@return neap.Row
local function read_input(input, name, served, row_of)
  local is_text = type(input) == "string"
  if not (is_text or json.is_list(input)) or #input == 0 then
    local message = "%s must be a string or a list of token ids, and not empty"
    problem.raise("invalid_value", "input", message, name)
  end
  local is_long = #input > served.context * (is_text and order.BYTES_PER_TOKEN or 1)
  local row = is_text and not is_long and problem.blaming("input", row_of, input) or { ids = {} }
  if is_long or #row.ids > served.context then
    local message = "%s is longer than the context of %d tokens"
    problem.raise("context_length_exceeded", "input", message, name, served.context)
  end
  for i = 1, is_text and 0 or #input do
    row.ids[i] = order.read_id(input[i], served.vocab, "input")
  end
  return row.ids[1] and row or problem.raise("invalid_value", "input", "%s has no tokens", name)
end

---Makes rows of some more inputs. The model sees none until all have proved right.
---@param row_of fun(text: string): neap.Row
---@param budget number bytes and ids
---@return number left of that
function Embedding:read(row_of, budget)
  local inputs = assert(self.inputs)
  while budget > 0 and #self.rows < #inputs do
    local index = #self.rows + 1
    local name = #inputs > 1 and ("input[%d]"):format(index - 1) or "input"
    local row = read_input(inputs[index], name, self.served, row_of)
    row.index, self.rows[index] = index, row
    budget, self.counts.prompt =
      budget - #inputs[index] - order.BYTES_PER_TOKEN, self.counts.prompt + #row.ids
    if self.counts.prompt > MOST_TOKENS then
      local message = "the request is over the limit of %d tokens"
      problem.raise("max_tokens_per_request", "input", message, MOST_TOKENS)
    end
  end
  if #self.rows == #inputs then
    self.inputs = nil
    table.sort(self.rows, rows.is_longer)
  end
  return budget
end

---@param values number[]
---@return string JSON
local function as_base64(values)
  local floats = ffi.new("float[?]", #values, values)
  return '"' .. base64(ffi.string(floats, 4 * #values)) .. '"'
end

---@param embed neap.Embedder
---@param row neap.Row
---@param vector Tensor
function Embedding:take(embed, row, vector)
  local values = embedder.values(embedder.shorten(embed, vector, self.given))
  local text = (self.given.encoding_format == "base64" and as_base64 or embedder.as_json)(values)
  local format = '{"embedding":%s,"index":%d,"object":"embedding"}'
  self.entries[row.index] = format:format(text, row.index - 1)
end

function Embedding:cancel() self.is_over = true end

---Sends the answer, if it is whole.
---@return boolean is_done
function Embedding:advance()
  if self.failure then error(self.failure, 0) end
  if self.inputs or self.rows[1] then return false end
  local usage = { prompt_tokens = self.counts.prompt, total_tokens = self.counts.prompt }
  local rest = json.encode { model = self.served.name, object = "list", usage = usage }
  local body = '{"data":[' .. table.concat(self.entries, ",") .. "]," .. rest:sub(2)
  Answer.send(self.exchange, 200, body)
  return true
end

return Embedding
