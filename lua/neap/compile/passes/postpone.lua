-- Puts off deep GEMMs that nothing waits for, as weights' gradients, until several fill the GPU evenly.
-- That keeps their operands in memory, so it goes only as far as there is room under the plan's peak.
local gemm_list = require "neap.compile.codegen.gemm_list"
local memory = require "neap.compile.passes.memory"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local MOST_GEMMS, FARTHEST = 16, 256 -- of a list; steps from its first
local MOST_WAVES = 4 -- of one GEMM; a larger one wastes little by itself
local FILLED_ALONE = 0.85 -- about how much of the GPU such a GEMM keeps busy by itself
local START = 0.1 -- waves that a launch costs
local ROOM = 0.97 -- of the peak, as buffers do not pack perfectly
local LIGHT = 2 ^ 22 -- bytes of a kernel that can wait with the GEMMs it follows

---@class Postponing
---@field steps Step[]
---@field target Target
---@field gemms table<integer, DeepGemm> by place
---@field uses table<Buffer, Use[]>
---@field needs integer[][]
---@field lives table<Buffer, Life> of the buffers that have memory of their own
---@field load integer[] bytes in use at each step
---@field room number
---@field gone table<Step, boolean>
local Postponing = {}
Postponing.__index = Postponing

function Postponing:measure_memory()
  local lives, uses, buffers = {}, step.uses(self.steps)
  self.uses = uses
  for _, buffer in ipairs(buffers) do
    if buffer.host and self.lives[buffer.host] then
      memory.extend(self.lives[buffer.host], uses[buffer])
    elseif not view.is_outer(buffer) then
      lives[#lives + 1] = memory.life(buffer, { uses[buffer][1] }) -- a list of its own, as guests add to it
      memory.extend(lives[#lives], uses[buffer])
      self.lives[buffer] = lives[#lives]
    end
  end
  local load, peak = memory.load(lives, #self.steps)
  self.load, self.room = load, ROOM * peak
end

---A later kernel that reads `buffer`, passes a test, and could run with the GEMM at `at`.
---@param at integer
---@param buffer Buffer
---@param test fun(g: DeepGemm, k: Kernel): boolean
---@return Step?
function Postponing:companion(at, buffer, test)
  for _, use in ipairs(self.uses[buffer]) do
    local s = use.step
    local fits = use.at > at and s.body and not self.gone[s] and test(self.gemms[at], s.body)
    for _, need in ipairs(fits and self.needs[use.at] or {}) do
      fits = fits and need <= at
    end
    if fits then return s end
  end
end

---Whether a kernel's result is only ever added up, all of it together.
---@param s Step
---@return boolean
function Postponing:is_only_summed(s)
  local parts = s.body.stores[1].buffer
  local uses = self.uses[parts]
  local k = #uses == 2 and view.is_private(parts) and uses[2].step.body
  if not k or k.rows ~= 1 or k.columns ~= parts.count then return false end
  local function is_parts(v) return v.buffer == parts end
  for _, v in ipairs(k:live()) do
    if is_parts(v) and v.index.key ~= k.column.key then return false end
    for _, operand in ipairs(v) do
      if is_parts(operand) and not (v.kind == "reduce" and v.op == "add") then return false end
    end
  end
  for _, store in ipairs(k.stores) do
    if is_parts(store.value) then return false end
  end
  return true
end

---@param at integer
---@param is_held table<Step, boolean> gets the GEMM there, and the kernels whose work it can do
---@param kept table<Life, boolean> gets its operands
function Postponing:hold(at, is_held, kept)
  local g = self.gemms[at]
  local fold = self:companion(at, g.a.buffer, gemm_list.is_fold)
  local squares = self:companion(at, g.step.outputs[1].buffer, gemm_list.is_squares)
  g.fold = fold and not is_held[fold] and fold or nil
  g.squares = squares and self:is_only_summed(squares) and squares or nil
  is_held[g.step], is_held[g.fold or g.step], is_held[g.squares or g.step] = true, true, true
  for _, v in ipairs { g.a, g.b } do
    local life = self.lives[v.buffer.host or v.buffer]
    if life then kept[life] = true end
  end
end

---@param at integer
---@param kept table<Life, boolean>
---@return boolean
function Postponing:has_room(at, kept)
  local bytes = 0
  for life in pairs(kept) do
    bytes = bytes + (life.last < at and life.bytes or 0)
  end
  return bytes == 0 or self.load[at] + bytes <= self.room
end

---The longest list that starts at `first` and ends by `limit`.
---@param first integer
---@param limit integer
---@return DeepGemm[]
---@return table<Step, boolean> waits the steps that depend on its GEMMs
function Postponing:list_from(first, limit)
  local list, is_held, waits, kept, leader = {}, {}, {}, {}, self.gemms[first]
  for at = first, leader and limit or 0 do
    local s, g, follows = self.steps[at], self.gemms[at], false
    for _, need in ipairs(not is_held[s] and not self.gone[s] and self.needs[at] or {}) do
      follows = follows or is_held[self.steps[need]]
    end
    if follows and not (s.body and s.bytes <= LIGHT) or not self:has_room(at, kept) then break end
    if follows then
      is_held[s], waits[s] = true, true
    elseif g and g.depth == leader.depth and g.a.dtype == leader.a.dtype then
      self:hold(at, is_held, kept)
      list[#list + 1] = g
      if #list == MOST_GEMMS then break end
    end
  end
  return list, waits
end

---Cuts the GEMMs into the lists that save the most waves of tiles.
---@return table<integer, integer> ends of the list that is best to start at a place, if any is
function Postponing:choose()
  local at_once, saved, ends = math.floor(self.target.processors / 2), { [#self.steps + 1] = 0 }, {}
  for first = #self.steps, 1, -1 do
    local tiles, area = 0, 0
    saved[first] = saved[first + 1]
    for i, g in ipairs((self:list_from(first, math.min(first + FARTHEST, #self.steps)))) do
      tiles, area = tiles + g.tiles, area + g.area
      local saving = area / at_once / FILLED_ALONE - math.ceil(tiles / at_once) - START
      if i > 1 and saving + saved[g.at + 1] > saved[first] then
        saved[first], ends[first] = saving + saved[g.at + 1], g.at
      end
    end
  end
  return ends
end

---Adds the steps from `first` to `last`, with their GEMMs as one.
---@param first integer
---@param last integer
---@param result Step[]
---@return integer last that it added
function Postponing:add_list(first, last, result)
  local later, list, waits = {}, self:list_from(first, last)
  for _, g in ipairs(list) do
    self.gone[g.step], self.gone[g.fold or g.step], self.gone[g.squares or g.step] =
      true, true, true
  end
  for at = first, list[#list].at do
    local s = self.steps[at]
    if not self.gone[s] then table.insert(waits[s] and later or result, s) end
  end
  result[#result + 1] = gemm_list.step(list, self.target)
  table.move(later, 1, #later, #result + 1, result)
  return list[#list].at
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local self, device =
    setmetatable({ steps = steps, gemms = {}, lives = {}, gone = {} }, Postponing), nil
  for at, s in ipairs(steps) do
    -- A collective should have its gradient soon, and SMs to run on.
    if step.IS_COLLECTIVE[s.op] then return steps end
    local target = s.kernel == "matmul" and s.device == (device or s.device) and target_of(s)
    local g = target and gemm_list.of(s, target)
    if target and g and g.tiles <= MOST_WAVES * target.processors / 2 then
      self.gemms[at], g.at, self.target, device = g, at, target, s.device
    end
  end
  if not device then return steps end
  self.needs = step.dependencies(steps)
  self:measure_memory()
  local result, ends, done = {}, self:choose(), 0
  for at, s in ipairs(steps) do
    if at > done and ends[at] then done = self:add_list(at, ends[at], result) end
    result[#result + 1] = at > done and not self.gone[s] and s or nil
  end
  return result
end
