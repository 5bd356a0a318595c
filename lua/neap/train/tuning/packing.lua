-- Packs examples of any lengths into the parts of a step. A part is rows of sequences, one after
-- another, and has one of a few sizes, since each size is compiled once.
local Store = require "neap.train.tuning.store"
local job = require "neap.distributed.job"
local neap = require "neap.ops"

local IGNORED = -100
local GRAIN = 16 -- of a row's width
local WIDEST_SHARED = 2048 -- unless one example needs more
local MOST_SIZES = 4 -- as a step's first, middle, last and only part, they fill compile's 16 recordings
local LEAST_SAVING = 0.04 -- of the tokens, for which another size is worth its recording

---@class neap.Packer
---@field width integer of a full row
---@field capacity integer tokens that a pass has room for; a longer example is a part by itself
---@field rows integer in a full part
---@field sizes integer[] that a part may have, in tokens
---@field device string
local Packer = {}
Packer.__index = Packer

---What a model and an objective get. R rows hold up to S sequences; padding counts as one more.
---@class neap.Part
---@field ids Tensor [R, T]
---@field targets Tensor [R, T]
---@field positions Tensor [R, T]
---@field documents Tensor [R, T]: the number of each token's sequence
---@field values Tensor [S + 1]: each one's example's value, and 0 where there is none
---@field scale Tensor which turns a sum over this part into its share of a mean

---@class neap.Layout
---@field [integer] { [integer]: integer, used: integer } which examples each row has
---@field size integer tokens that it needs

---@param x number
---@param multiple integer
---@return integer
local function round_up(x, multiple) return math.ceil(x / multiple) * multiple end

---@param longest integer inputs of an example
---@param count integer examples in a step
---@param capacity number tokens in a pass
---@param device string
---@return neap.Packer
function Packer.new(longest, count, capacity, device)
  capacity = round_up(math.max(math.min(capacity, 2 * count * longest), 1), GRAIN)
  local width = math.max(round_up(longest, GRAIN), math.min(capacity, WIDEST_SHARED))
  local rows = math.max(math.floor(capacity / width), 1)
  local self = { width = width, capacity = capacity, rows = rows, device = device }
  self.sizes = { rows * width, width > capacity and capacity or nil }
  return setmetatable(self, Packer)
end

---@param lengths integer[]
---@return integer[] their places, the longest first
local function longest_first(lengths)
  local order = {}
  for i in ipairs(lengths) do
    order[i] = i
  end
  table.sort(
    order,
    function(a, b) return lengths[a] > lengths[b] or lengths[a] == lengths[b] and a < b end
  )
  return order
end

---Shares examples among the ranks, so that each has about as many tokens.
---@param lengths integer[]
---@return integer[][] places for each rank
function Packer.deal(lengths)
  local hands, totals = {}, {}
  for rank = 1, job.data.size do
    hands[rank], totals[rank] = {}, 0
  end
  for _, i in ipairs(longest_first(lengths)) do
    local least = 1
    for rank = 2, job.data.size do
      least = totals[rank] < totals[least] and rank or least
    end
    table.insert(hands[least], i)
    totals[least] = totals[least] + lengths[i] + 1
  end
  return hands
end

---Puts each example, from the longest down, in the first row that has room.
---@param lengths integer[]
---@return neap.Layout[]
function Packer:lay_out(lengths)
  local rows, layouts = {}, {}
  for _, i in ipairs(longest_first(lengths)) do
    local r = 1
    while rows[r] and rows[r].used + lengths[i] > math.min(self.width, self.capacity) do
      r = r + 1
    end
    rows[r] = rows[r] or { used = 0 }
    rows[r][#rows[r] + 1], rows[r].used = i, rows[r].used + lengths[i]
  end
  for first = 1, #rows, self.rows do
    local layout = { unpack(rows, first, math.min(first + self.rows - 1, #rows)) }
    layout.size = layout[2] and #layout * self.width or round_up(layout[1].used, GRAIN)
    layouts[#layouts + 1] = layout
  end
  return layouts
end

---@param sizes integer[]
---@param needed integer
---@return integer the least that is enough
local function fit(sizes, needed)
  local best = math.huge
  for _, size in ipairs(sizes) do
    best = size >= needed and math.min(best, size) or best
  end
  return best --[[@as integer]]
end

---Adds the sizes that save the most padding on these steps.
---@param samples integer[][] the lengths of one rank's examples in each
function Packer:choose_sizes(samples)
  local count_of, sizes = {}, self.sizes
  for _, lengths in ipairs(samples) do
    for _, layout in ipairs(self:lay_out(lengths)) do
      count_of[layout.size] = (count_of[layout.size] or 0) + 1
    end
  end
  local function cost_with(extra)
    local total = 0
    for needed, count in pairs(count_of) do
      total = total + count * math.min(fit(sizes, needed), extra >= needed and extra or math.huge)
    end
    return total
  end
  while #sizes < MOST_SIZES do
    local best, least = 0, cost_with(0) * (1 - LEAST_SAVING)
    for size in pairs(count_of) do
      local cost = cost_with(size)
      if cost < least or cost == least and size < best then
        best, least = size, cost
      end
    end
    if best == 0 then break end
    sizes[#sizes + 1] = best
  end
end

---Gives the layouts their sizes, which are the same on every rank, as is their number.
---@param layouts neap.Layout[]
function Packer:settle(layouts)
  local function agree(numbers) return job.size > 1 and job.most(numbers) or numbers end
  local needed = {}
  for i = 1, agree({ math.max(#layouts, 1) })[1] do
    layouts[i] = layouts[i] or { size = GRAIN }
    needed[i] = layouts[i].size
  end
  for i, size in ipairs(agree(needed)) do
    layouts[i].size = fit(self.sizes, size)
  end
end

---@param examples neap.Example[]
---@return integer[]
function Packer.lengths_of(examples)
  local lengths = {}
  for i, example in ipairs(examples) do
    lengths[i] = Store.length_of(example)
  end
  return lengths
end

---@param examples neap.Example[]
---@param layout neap.Layout
---@param most integer sequences, S
---@param scale number
---@return neap.Part
function Packer:part(examples, layout, most, scale)
  local width = math.min(layout.size, self.width)
  local ids, targets, positions, documents, values, count = {}, {}, {}, {}, {}, 0
  for at = 1, layout.size do
    ids[at], targets[at], positions[at], documents[at] = 1, IGNORED, 1, most + 1
  end
  for number = 1, most + 1 do
    values[number] = 0
  end
  for r, row in ipairs(layout) do
    local at = (r - 1) * width
    for _, i in ipairs(row) do
      for _, sequence in ipairs(examples[i]) do
        count = count + 1
        values[count] = examples[i].value or 1
        for t = 1, #sequence - 1 do
          at = at + 1
          ids[at], positions[at], documents[at] = math.abs(sequence[t]), t, count
          targets[at] = sequence[t + 1] < 0 and -sequence[t + 1] or IGNORED
        end
      end
    end
  end
  local on = self.device
  local function grid(list) return neap.tensor(list, { dtype = "int64" }):view(-1, width):to(on) end
  return {
    ids = grid(ids),
    targets = grid(targets),
    positions = grid(positions),
    documents = grid(documents),
    values = neap.tensor(values):to(on),
    scale = neap.tensor(scale):to(on),
  }
end

return Packer
