-- Joins neighbouring elementwise steps on the CPU into one launch, which runs them all on one tile
-- before the next. kernels/cpu/real/tiles.c describes the launch.
local core = require "neap.core"
local flow_of = require "neap.compile.flow"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local NEAR = 16 -- steps; those further apart stay apart, so that no value is made long before its use
local MAX_STEPS, OPERANDS = 16, 3
local LEAST_WIDTH = 32 -- shorter rows would slow the steps that have none

---An operand, as its step passes over it.
---@class Track
---@field view View
---@field width integer? of its rows; nil if any will do
---@field row integer? the stride between them
---@field column integer the stride along them

---@class Link
---@field step Step
---@field count integer of elements
---@field tracks table<integer, Track> the output at 0, then the inputs that are tensors

---@param v View
---@param out View
---@return Track? track nil unless it is rows that are contiguous, or that each repeat one element
local function track_of(v, out)
  local walk = view.walk(out.shape, view.broadcast(v, out.shape), view.order(out.stride))
  local inner = walk[#walk] or { stride = 1 }
  if #walk > 2 or inner.stride > 1 or #walk == 2 and inner.size < LEAST_WIDTH then return end
  local track = { view = v, column = inner.stride }
  if #walk == 2 then
    track.width, track.row = inner.size, walk[1].stride
  end
  return track
end

---@param s Step
---@return Link?
local function link_of(s)
  if s.device ~= "cpu" or s.kernel ~= "elementwise" or s.compute == "int64" then return end
  local out = s.outputs[1]
  local link = { step = s, count = view.count(out), tracks = {} }
  for i = 0, #s.inputs do
    local v = i == 0 and out or s.inputs[i]
    link.tracks[i] = v and track_of(v, out) or nil
    if v and not link.tracks[i] then return end
  end
  return link.count > 0 and link.tracks[0].column == 1 and link or nil
end

---Whether two tracks meet the same elements in the same order.
---@param a Track
---@param b Track
---@return boolean
local function coincide(a, b)
  local x, y = a.view, b.view
  local is_same_start = x.buffer == y.buffer and x.offset == y.offset and x.dtype == y.dtype
  return is_same_start and a.width == b.width and a.row == b.row and a.column == b.column
end

---The width of the rows in which the links can run as one. They can if each tile of whatever is
---written is used by that tile alone.
---@param links Link[]
---@return integer?
local function width_of(links)
  local width
  for _, link in ipairs(links) do
    if link.count ~= links[1].count or link.step.compute ~= links[1].step.compute then return end
    for _, track in pairs(link.tracks) do
      width = width or track.width
      if track.width and track.width ~= width then return end
      for _, writer in ipairs(links) do
        local out = writer.tracks[0]
        local meets = out.view.buffer == track.view.buffer and view.overlap(out.view, track.view)
        if meets and not coincide(out, track) then return end
      end
    end
  end
  return #links <= MAX_STEPS and (width or links[1].count) or nil
end

---@param track Track
---@param rows integer
---@param width integer
---@return View
local function as_rows(track, rows, width)
  local v = view.copy(track.view)
  v.shape, v.stride = { rows, width }, { track.row or width * track.column, track.column }
  return v
end

---@param links Link[]
---@param is_needed fun(v: View): boolean outside the chain
---@return Step
local function chain_of(links, is_needed)
  local width = assert(width_of(links))
  local rows, inputs, outputs, names = links[1].count / width, {}, {}, {}
  local attrs = { rows, width }
  for at, link in ipairs(links) do
    local s, out = link.step, link.tracks[0]
    table.insert(attrs, core.variant(s.op))
    for i = 1, OPERANDS do
      local track = link.tracks[i]
      local input, value = track and as_rows(track, rows, width) or false, s.numbers[i] or 0
      for earlier = 1, track and at - 1 or 0 do
        if coincide(links[earlier].tracks[0], track) then
          input, value = view.copy(outputs[earlier]), earlier - 1
        end
      end
      inputs[#inputs + 1], attrs[#attrs + 1] = input, value
    end
    names[at] = s.op
    outputs[at] = is_needed(out.view) and as_rows(out, rows, width)
      or view.new("cpu", out.view.dtype, {})
  end
  return {
    op = "tiles",
    kernel = "tiles",
    name = "tiles: " .. table.concat(names, " "),
    device = "cpu",
    compute = links[1].step.compute,
    inputs = inputs,
    outputs = outputs,
    attrs = attrs,
    numbers = {},
  }
end

---Joins each step to the earlier ones that pass over one of its operands as it does.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param links table<integer, Link>
---@return Flow
local function find_chains(steps, uses, links)
  local flow = flow_of(steps)
  for at = 1, #steps do
    for i = 0, links[at] and OPERANDS or -1 do
      local track = links[at].tracks[i]
      for _, use in ipairs(track and track.column == 1 and uses[track.view.buffer] or {}) do
        local a, b = flow.nodes[use.at], flow.nodes[at]
        local is_near = use.at < at and links[use.at] and at - a.places[#a.places] <= NEAR
        if is_near and a ~= b and view.overlap(use.view, track.view) then
          if width_of(step.pick(links, flow.places(a, b))) then flow:join(a, b, at) end
        end
      end
    end
  end
  return flow
end

---@param steps Step[]
---@return Step[]
return function(steps)
  local links, joined = {}, {}
  for at, s in ipairs(steps) do
    links[at] = link_of(s)
  end
  if not next(links) then return steps end
  local uses = step.uses(steps)
  local flow = find_chains(steps, uses, links)
  for i, node in ipairs(flow:order()) do
    local is_needed = flow:escapes(node, uses)
    local is_chain = #node.places > 1
    joined[i] = is_chain and chain_of(step.pick(links, node.places), is_needed)
      or steps[node.places[1]]
  end
  return joined
end
