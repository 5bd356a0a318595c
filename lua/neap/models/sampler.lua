-- Draws the next token of each sequence from its row of logits, on their device, with the steps of
-- Transformers in their order. It is never compiled, so no recording holds an option. The ids are
-- ready on the device before the host reads them, so a GPU can go on to the next step meanwhile.
-- B is the batch and V the vocabulary.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local sampler = {}

local BLOCK = 256 -- a long row is searched by blocks, and then within those that matter

---By the outcome of `draw_tokens`; see src/ops/tokens.h.
local FAILURES = {
  [-1] = "the options and the logits leave no token to draw",
  [-2] = "the logits hold NaN or infinity",
}

---@param list table of numbers, or of lists of them
---@param like Tensor on the device wanted
---@param name string? a dtype, in place of its own
---@return Tensor
local function tensor_of(list, like, name)
  return neap.tensor(list, { dtype = name or like.dtype, device = like.device })
end

---@param x Tensor [B, V]
---@param rows integer[] rising
---@return Tensor [#rows, V]
local function rows_of(x, rows)
  return #rows == #x and x or x:index_select(1, tensor_of(rows, x, "int64"))
end

---@param x Tensor [B, V]
---@param filler number
---@return Tensor [B, N, BLOCK]
local function in_blocks(x, filler)
  local missing = -x:size(2) % BLOCK
  return (missing > 0 and x:pad(2, 0, missing, { value = filler }) or x):reshape(#x, -1, BLOCK)
end

---@param blocks Tensor [B, N, BLOCK]
---@param chosen Tensor [B, K]
---@return Tensor [B, K * BLOCK]
local function take_blocks(blocks, chosen)
  local ids = chosen:unsqueeze(3):expand(#chosen, chosen:size(2), BLOCK)
  return blocks:gather(2, ids):view(#chosen, -1)
end

---As `topk`. The k highest logits are in the k blocks with the highest.
---@param logits Tensor [B, V]
---@param k integer
---@return Tensor values [B, k]
---@return Tensor ids
local function likeliest(logits, k)
  if 2 * k * BLOCK > logits:size(2) then return logits:topk(k) end
  local blocks = in_blocks(logits, -math.huge)
  local chosen = select(2, blocks:max(3):topk(k)):sort()
  local values, places = take_blocks(blocks, chosen):topk(k)
  local inner = (places - 1) % BLOCK
  local outer = ((places - 1 - inner) / BLOCK):to "int64"
  return values, (chosen:gather(2, outer + 1) - 1) * BLOCK + inner + 1
end

---Changes some logits in place, those of all rows at once.
---@param logits Tensor [B, V]
---@param sequences neap.Sequence[]
---@param method string of a sequence, which gives an amount for each id to change, or nil
---@param change fun(logits: Tensor, amounts: Tensor): Tensor
local function adjust(logits, sequences, method, change)
  local vocab, places, amounts = logits:size(2), {}, {}
  for row, sequence in ipairs(sequences) do
    for id, amount in pairs(not sequence.finish_reason and sequence[method](sequence) or {}) do
      local at = #places + 1
      if id <= vocab then
        places[at], amounts[at] = (row - 1) * vocab + id, amount
      end
    end
  end
  if #places == 0 then return end
  local flat, ids = logits:view(-1), tensor_of(places, logits, "int64")
  flat:index_copy_(1, ids, change(flat:index_select(1, ids), tensor_of(amounts, logits)))
end

---@param logits Tensor
---@param penalties Tensor
---@return Tensor
local function lower(logits, penalties)
  return logits:lt(0):where(logits * penalties, logits / penalties)
end

---@param logits Tensor [B, V]
---@param sequences neap.Sequence[]
---@return Tensor logits with biases, penalties and bans
local function constrain(logits, sequences)
  local is_changed = false
  for _, sequence in ipairs(sequences) do
    is_changed = is_changed or sequence.changes_logits and not sequence.finish_reason
  end
  if not is_changed then return logits end
  local wide = dtype.compute(logits.dtype)
  logits = wide == logits.dtype and logits:clone() or logits:to(wide)
  adjust(logits, sequences, "biases", neap.add)
  adjust(logits, sequences, "divisors", lower)
  adjust(logits, sequences, "penalties", neap.sub)
  for row, sequence in ipairs(sequences) do
    local is_open = not sequence.finish_reason
    local banned = is_open and sequence.guide and sequence.guide:banned(logits:size(2))
    if banned then logits[row] = logits[row]:masked_fill(banned:to(logits.device), -math.huge) end
    if is_open and sequence.options.rule then sequence.options.rule(logits[row], sequence.ids) end
  end
  return logits
end

---@param sequences neap.Sequence[]
---@param like Tensor
---@return Tensor? settings for `draw_tokens`, unless all are greedy
local function settings_of(sequences, like)
  local settings, is_greedy = {}, true
  for row, sequence in ipairs(sequences) do
    local options = sequence.options
    local is_sure = options.temperature == 0 or options.top_p == 0 or options.top_k == 1
    if is_sure or sequence.finish_reason then
      settings[row] = { 0, 0, 1, 0, 0 }
    else
      local heat = math.min(math.max(options.temperature, 1e-37), 1e37)
      settings[row], is_greedy =
        { heat, options.top_k or 0, options.top_p or 1, options.min_p or 0, sequence:random() },
        false
    end
  end
  return not is_greedy and tensor_of(settings, like, "float64") or nil
end

---@param logits Tensor [B, V] as the model gave them
---@param sequences neap.Sequence[]
---@param ids table<integer, integer> by row
---@return table<integer, neap.LogProb> by row, for those that ask
local function score(logits, sequences, ids)
  local rows, chosen, most, entries = {}, {}, 1, {}
  for row, sequence in ipairs(sequences) do
    if ids[row] and sequence.log_probs then
      rows[#rows + 1], chosen[#rows + 1] = row, { ids[row] }
      most = math.max(most, sequence.options.log_probs)
    end
  end
  if #rows == 0 then return entries end
  local all = rows_of(logits, rows):to(dtype.compute(logits.dtype)):log_softmax()
  local own = all:gather(2, tensor_of(chosen, all, "int64")):totable()
  local values, places = likeliest(all, math.min(most, all:size(2)))
  values, places = values:totable(), places:totable()
  for i, row in ipairs(rows) do
    local top = {}
    for rank = 1, math.min(sequences[row].options.log_probs, #places[i]) do
      top[rank] = { id = places[i][rank], log_prob = values[i][rank] }
    end
    entries[row] = { id = ids[row], log_prob = own[i][1], top = top }
  end
  return entries
end

---@type table<string, Stream> by device
local side_streams = {}

---Makes a function that gives a tensor's values, and waits for nothing that is queued after now.
---@param x Tensor
---@return fun(): integer[]
local function read_later(x)
  if not capabilities(x.device).has_streams then
    return function() return x:totable() end
  end
  side_streams[x.device] = side_streams[x.device] or require("neap.cuda.streams").Stream(x.device)
  local stream = side_streams[x.device]
  local copy = stream:run(x.clone, x)
  return function() return stream:run(copy.totable, copy) end
end

---Whether the ids that the device draws will be these sequences', and the model has to read them.
---@param sequences neap.Sequence[]
---@return boolean all of them go on, unless a stop comes
---@return boolean any
function sampler.will_go_on(sequences)
  local all, any = true, false
  for _, sequence in ipairs(sequences) do
    if sequence.guide then return false, false end
    local goes_on = not sequence.finish_reason and sequence.drawn + 1 < sequence.count
    all, any = all and goes_on, any or goes_on
  end
  return all, any
end

---@param sequences neap.Sequence[]
---@param logits Tensor [B, V]
---@param meanwhile fun(ids: Tensor)?
---@return integer[] ids
---@return integer[] rows whose guides refused theirs
---@return neap.Sequence[] refused
local function draw(sequences, logits, meanwhile)
  local on_device, outcomes =
    core.ops.draw_tokens(constrain(logits, sequences), settings_of(sequences, logits))
  local read = meanwhile and read_later(outcomes)
  if meanwhile then meanwhile(on_device) end
  local drawn, ids, rows, refused = {}, {}, {}, {}
  for row, outcome in ipairs(read and read() or outcomes:totable()) do
    local is_open = not sequences[row].finish_reason
    if is_open and FAILURES[outcome] then sequences[row]:fail(FAILURES[outcome]) end
    drawn[row] = is_open and outcome > 0 and outcome or nil
  end
  local entries = score(logits, sequences, drawn)
  for row, sequence in ipairs(sequences) do
    ids[row] = drawn[row] or 1
    if drawn[row] and sequence:push(drawn[row], entries[row]) then
      rows[#rows + 1], refused[#rows + 1] = row, sequence
    end
  end
  return ids, rows, refused
end

---Draws a token for each sequence that is still open, and hands it over.
---@param sequences neap.Sequence[]
---@param logits Tensor [B, V], which stay as they are
---@param meanwhile fun(ids: Tensor)? gets the ids [B, 1] on the device, before the host waits for
---them; see `will_go_on`. It must pin the tensors that it keeps.
---@return integer[] ids for the model to read next: 1 where none was drawn
function sampler.draw(sequences, logits, meanwhile)
  local mark = core.mark()
  local ids, rows, refused = draw(sequences, logits:detach(), meanwhile)
  while rows[1] do
    core.keep(mark)
    local again, places, rest = draw(refused, rows_of(logits:detach(), rows))
    for i, row in ipairs(rows) do
      ids[row] = again[i]
    end
    for i, place in ipairs(places) do
      places[i] = rows[place]
    end
    rows, refused = places, rest
  end
  core.keep(mark)
  return ids
end

return sampler
