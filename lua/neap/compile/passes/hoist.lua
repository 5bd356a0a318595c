-- Copies each piece of a long stack as soon as it is made, as the outputs of a recurrence are. The
-- copy then becomes one more store of the kernel that makes the piece.
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local FEWEST = 8 -- pieces; the whole stack is in memory from the first on
local LONGEST_SCAN = 64 -- of a piece's uses

---@param a Use
---@param b Use
---@return boolean
local function lies_lower(a, b) return a.view.offset < b.view.offset end

---The copies of alike pieces that are a private buffer's first uses, if there are at least `fewest`
---and they lie apart. They can then run in any order.
---@param uses Use[]
---@param fewest integer
---@return Use[]
local function pieces_of(uses, fewest)
  local pieces = {}
  for i, use in ipairs(#uses >= fewest and view.is_private(uses[1].view.buffer) and uses or {}) do
    local v = use.view
    if use.reads or not step.is_copy(use.step) or v.dtype ~= v.buffer.dtype then break end
    if not view.are_alike(v, uses[1].view) then break end
    pieces[i] = use
  end
  table.sort(pieces, lies_lower)
  for i = 2, #pieces do -- if they are evenly spaced, the first stands for all
    local first, v = pieces[1].view, pieces[i].view
    local is_even = v.offset - first.offset == (i - 1) * (pieces[2].view.offset - first.offset)
    if not is_even or view.overlap(first, v) then return {} end
  end
  return #pieces >= fewest and pieces or {}
end

---Where a box of `from`, which is all of a buffer in order, lands when that is copied to `to`.
---@param v View
---@param from View
---@param to View
---@return View?
local function landed(v, from, to)
  if #v.shape ~= #from.shape then return end
  local moved = view.copy(to)
  for d, size in ipairs(from.shape) do
    local first = size > 1 and math.floor(v.offset / from.stride[d]) % size or 0
    if first + v.shape[d] > size or v.shape[d] > 1 and v.stride[d] ~= from.stride[d] then return end
    moved.offset = moved.offset + first * to.stride[d]
  end
  moved.shape = v.shape
  return moved
end

---If a copy's source is a stack that is made only for it, sends that one's pieces to the copy's target.
---@param uses table<Buffer, Use[]>
---@param copy Step
---@return boolean? is_needless the copy
local function bypass(uses, copy)
  local from, to = copy.inputs[1], copy.outputs[1]
  if from.dtype ~= to.dtype or not (view.covers(from) and view.is_contiguous(from)) then return end
  if table.concat(from.shape, " ") ~= table.concat(to.shape, " ") then return end
  local pieces, places = pieces_of(uses[from.buffer], 2), {}
  if #pieces < 2 or #pieces ~= #uses[from.buffer] - 1 then return end
  for i, piece in ipairs(pieces) do
    places[i] = landed(piece.view, from, to)
    if not places[i] then return end
  end
  for i, piece in ipairs(pieces) do
    piece.step.outputs[1] = places[i]
  end
  return true
end

---Makes one stack of a stack of stacks, which is what a `cat` of many tensors is.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param buffers Buffer[]
---@return Step[] steps the same table, if there is none
local function flattened(steps, uses, buffers)
  local gone, is_stale = {}, {}
  for _, buffer in ipairs(buffers) do
    for _, piece in ipairs(not is_stale[buffer] and pieces_of(uses[buffer], FEWEST) or {}) do
      local inner = piece.step.inputs[1].buffer
      if not is_stale[inner] and bypass(uses, piece.step) then
        gone[piece.step], is_stale[inner], is_stale[buffer] = true, true, true
      end
    end
  end
  return next(gone) and step.without(steps, gone) or steps
end

---The place of the last step before `at` that writes a buffer, if a copy could be fused with it.
---@param uses Use[]
---@param at integer
---@return integer?
local function maker_of(uses, at)
  for i = #uses <= LONGEST_SCAN and #uses or 0, 1, -1 do
    local use = uses[i]
    if use.writes and use.at < at then return use.step.kernel == "elementwise" and use.at or nil end
  end
end

---@param given Step[]
---@return Step[]
return function(given)
  local uses, buffers = step.uses(given)
  local steps = flattened(given, uses, buffers)
  if steps ~= given then
    uses, buffers = step.uses(steps)
  end
  local after, is_moved, result = {}, {}, {}
  for _, buffer in ipairs(buffers) do
    for _, piece in ipairs(pieces_of(uses[buffer], FEWEST)) do
      local at = maker_of(uses[piece.step.inputs[1].buffer], piece.at)
      if at then
        after[at], is_moved[piece.step] = after[at] or {}, true
        table.insert(after[at], piece.step)
      end
    end
  end
  for at, s in ipairs(steps) do
    result[#result + 1] = not is_moved[s] and s or nil
    for _, copy in ipairs(after[at] or {}) do
      result[#result + 1] = copy
    end
  end
  return result
end
