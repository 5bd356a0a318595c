-- Finds the log-probabilities of many sequences, in passes of those that are alike in length.
local neap = require "neap.ops"
local scope = require "neap.base.scope"

local IGNORED = -100
local POOL = 16 -- passes' worth of sequences are sorted together

---@alias neap.Scored { ids: Tensor, count: integer, on_score: fun(total: number) }

---@class neap.Scorer
---@field model Module
---@field precision string
---@field device string
---@field most number tokens in a pass, unless one sequence has more
---@field pool neap.Scored[]
---@field pooled integer tokens
local Scorer = {}
Scorer.__index = Scorer

---@param model Module
---@param precision string
---@param device string
---@param most number
---@return neap.Scorer
function Scorer.new(model, precision, device, most)
  local self = { model = model, precision = precision, device = device, most = most }
  self.pool, self.pooled = {}, 0
  return setmetatable(self, Scorer)
end

---Padding goes on the right, where no token before it looks.
---@param rows neap.Scored[] the longest first
---@return number[]
function Scorer:pass(rows)
  local shape = { #rows, #rows[1].ids - 1 }
  local ids = neap.ones(shape, { dtype = "int64" })
  local targets = neap.full(shape, IGNORED, { dtype = "int64" })
  for i, row in ipairs(rows) do
    local length = #row.ids - 1
    ids[{ i, { 1, length } }] = row.ids:narrow(1, 1, length)
    targets[{ i, { length - row.count + 1, length } }] = row.ids[{ { -row.count, -1 } }]
  end
  local model, on = self.model, self.device
  local scores = neap.autocast(self.precision, model.log_probs, model, ids:to(on), targets:to(on))
  return scores:to("cpu"):to("float64"):sum(2):totable()
end

---Scores all that has been added.
function Scorer:flush()
  local pool, first = self.pool, 1
  self.pool, self.pooled = {}, 0
  table.sort(pool, function(a, b) return #a.ids > #b.ids end)
  while pool[first] do
    local count = math.max(math.floor(self.most / (#pool[first].ids - 1)), 1)
    local rows = { unpack(pool, first, math.min(first + math.min(count, 1024) - 1, #pool)) }
    for i, total in ipairs(neap.no_grad(scope, self.pass, self, rows)) do
      rows[i].on_score(total)
    end
    first = first + #rows
  end
end

---@param ids Tensor a vector, of which the first only prompts
---@param count integer of its last tokens that are scored
---@param on_score fun(total: number) called now or later, with the sum of their log-probabilities
function Scorer:add(ids, count, on_score)
  self.pool[#self.pool + 1] = { ids = ids, count = count, on_score = on_score }
  self.pooled = self.pooled + #ids
  if self.pooled >= POOL * self.most then self:flush() end
end

return Scorer
