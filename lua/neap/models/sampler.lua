-- Draws the next token of each sequence from its row of logits, on their device, with the steps of
-- Transformers in their order. It is never compiled, so no recording holds an option.
-- B is the batch and V the vocabulary.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local sampler = {}

local KEEP = { keepdim = true }
local BLOCK = 256 -- a long row is searched by blocks, and then within those that matter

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

---Draws a place in each row, with chances in proportion to its weights.
---@param weights Tensor [B, V]
---@param sequences neap.Sequence[]
---@return Tensor places [B, 1]
local function pick(weights, sequences)
  if weights:size(2) > 16 * BLOCK then
    local blocks = in_blocks(weights, 0)
    local block = pick(blocks:sum(3), sequences)
    return (block - 1) * BLOCK + pick(take_blocks(blocks, block), sequences)
  end
  local totals, draws = weights:to("float64"):cumsum(2), {}
  for row, sequence in ipairs(sequences) do
    draws[row] = { sequence:random() }
  end
  local shares = totals / totals:narrow(2, totals:size(2), 1)
  return shares:searchsorted(tensor_of(draws, shares), { right = true })
end

---top_p by rejection, with no sort. A token is in the nucleus if those ranked above it weigh less
---than the bound. If it is not, the nucleus lies among those, and the next draw is from them alone.
---@param logits Tensor [B, V], which rank the tokens, as their places do among equals
---@param weights Tensor [B, V]
---@param bounds number[]
---@param sequences neap.Sequence[]
---@return Tensor places [B, 1]
local function pick_within(logits, weights, bounds, sequences)
  local places = pick(weights, sequences)
  local pivots = logits:gather(2, places)
  local above = weights * logits:ge(pivots)
  -- Most draws pass even with all their equals counted. For the rest, the later equals come out.
  local at_most, is_sure = (above:sum(2, KEEP) - weights:gather(2, places)):totable(), true
  for row, place in ipairs(places:totable()) do
    if at_most[row][1] >= bounds[row] then
      local later = { row, { place[1], -1 } }
      above[later]:mul_(logits[later]:gt(pivots[row]))
      is_sure = false
    end
  end
  if is_sure then return places end
  local rows, their_bounds, theirs = {}, {}, {}
  for row, weight in ipairs(above:sum(2):totable()) do
    if weight > 0 and math.min(weight, at_most[row][1]) >= bounds[row] then
      local at = #rows + 1
      rows[at], their_bounds[at], theirs[at] = row, bounds[row], sequences[row]
    end
  end
  if #rows == 0 then return places end
  local again = pick_within(rows_of(logits, rows), rows_of(above, rows), their_bounds, theirs)
  return places:index_copy_(1, tensor_of(rows, places), again)
end

---@param logits Tensor [B, V]
---@param tops Tensor [B, 1], the highest of each row, and finite
---@param sequences neap.Sequence[]
---@return Tensor places [B, 1]
local function sample(logits, tops, sequences)
  local settings, has_min_p, has_top_p = {}, false, false
  for row, sequence in ipairs(sequences) do
    local options = sequence.options
    settings[row] = { math.min(math.max(options.temperature, 1e-37), 1e37), options.min_p or 0 }
    has_min_p, has_top_p = has_min_p or settings[row][2] > 0, has_top_p or (options.top_p or 1) < 1
  end
  settings = tensor_of(settings, logits)
  local weights = (logits - tops):div_(settings:narrow(2, 1, 1)):exp() -- the highest is 1
  local bounds = has_top_p and weights:sum(2):totable()
  if has_min_p then weights:mul_(weights:ge(settings:narrow(2, 2, 1))) end
  if not bounds then return pick(weights, sequences) end
  for row, sequence in ipairs(sequences) do
    local share = sequence.options.top_p or 1
    bounds[row] = share < 1 and bounds[row] * share or math.huge
  end
  return pick_within(logits, weights, bounds, sequences)
end

---Changes some logits in place, those of all rows at once.
---@param logits Tensor [B, V]
---@param sequences neap.Sequence[]
---@param method string of a sequence, which gives an amount for each id to change, or nil
---@param change fun(logits: Tensor, amounts: Tensor): Tensor
local function adjust(logits, sequences, method, change)
  local vocab, places, amounts = logits:size(2), {}, {}
  for row, sequence in ipairs(sequences) do
    for id, amount in pairs(sequence[method](sequence) or {}) do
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
    is_changed = is_changed or sequence.changes_logits
  end
  if not is_changed then return logits end
  logits = logits:clone()
  adjust(logits, sequences, "biases", neap.add)
  adjust(logits, sequences, "divisors", lower)
  adjust(logits, sequences, "penalties", neap.sub)
  for row, sequence in ipairs(sequences) do
    local banned = sequence.guide and sequence.guide:banned(logits:size(2))
    if banned then logits[row] = logits[row]:masked_fill(banned:to(logits.device), -math.huge) end
    if sequence.options.rule then sequence.options.rule(logits[row], sequence.ids) end
  end
  return logits
end

---Rows are drawn together if they choose among equally many tokens, so no row affects another.
---@param logits Tensor [B, V]
---@param sequences neap.Sequence[]
---@return table<integer, integer> ids by row; a sequence that has none has failed
local function choose(logits, sequences)
  local vocab, tops, groups, ids = logits:size(2), logits:max(2, KEEP), {}, {}
  for row, top in ipairs(tops:view(-1):totable()) do
    local options = sequences[row].options
    local is_greedy = options.temperature == 0 or options.top_p == 0
    local width = is_greedy and 1 or math.min(options.top_k or vocab, vocab)
    if top == -math.huge then
      sequences[row]:fail "the options and the logits leave no token to draw"
    elseif top ~= top or top == math.huge and width > 1 then
      sequences[row]:fail "the logits hold NaN or infinity"
    else
      local group = groups[width] or { rows = {} }
      groups[width], group[#group + 1], group.rows[#group + 1] = group, sequences[row], row
    end
  end
  for width, group in pairs(groups) do
    local theirs = rows_of(logits, group.rows)
    local drawn
    if width == 1 then
      drawn = theirs:argmax(2)
    elseif width == vocab then
      drawn = sample(theirs, rows_of(tops, group.rows), group)
    else
      local values, places = likeliest(theirs, width)
      drawn = places:gather(2, sample(values, rows_of(tops, group.rows), group))
    end
    for i, id in ipairs(drawn:view(-1):totable()) do
      ids[group.rows[i]] = id
    end
  end
  return ids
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
  local all = rows_of(logits, rows):log_softmax()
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

---Draws a token for each sequence that is still open, and hands it over.
---@param sequences neap.Sequence[]
---@param logits Tensor [B, V], which stay as they are
---@return integer[] ids for the model to read next: 1 where none was drawn
function sampler.draw(sequences, logits)
  local rows, ids = {}, {}
  for row, sequence in ipairs(sequences) do
    ids[row], rows[#rows + 1] = 1, not sequence.finish_reason and row or nil
  end
  while #rows > 0 do
    local mark, open, refused = core.mark(), {}, {}
    for i, row in ipairs(rows) do
      open[i] = sequences[row]
    end
    local theirs = rows_of(logits:detach(), rows):to(dtype.compute(logits.dtype))
    local drawn = choose(constrain(theirs, open), open)
    local entries = score(theirs, open, drawn)
    core.keep(mark)
    for i, row in ipairs(rows) do
      ids[row] = drawn[i] or 1
      refused[#refused + 1] = drawn[i] and open[i]:push(drawn[i], entries[i]) and row or nil
    end
    rows = refused
  end
  return ids
end

return sampler
