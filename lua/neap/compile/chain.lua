-- Whether steps can be one GPU kernel, and how its threads are laid out. The kernel sees every step
-- as working on the same [rows, width] elements, which each operand reaches by its own strides.
local view = require "neap.compile.ir.view"

local chain = {}

---An operand of a member.
---@class Term
---@field view View absent for dropout's count of elements
---@field stride integer[] over the member's shape
---@field writes boolean?
---@field is_apart boolean? it is not one element for each of the kernel's
---@field walk Walk once the member has an order
---@field key string equal for operands that are the same element

---A step, as part of a kernel.
---@class Member
---@field step Step
---@field shape integer[]
---@field operands table<string|integer, Term>
---@field list Term[] the same, in a fixed order
---@field is_rowwise boolean? its last dimension must be the kernel's width
---@field sums integer? how many sums down the columns it makes

---@class Layout
---@field rows integer
---@field width integer
---@field pack integer elements a thread
---@field team integer threads that share a row, or a tile of it
---@field teams integer in a block
---@field tiles integer across a row
---@field parameters integer at most
---@field loops boolean a block stays for many rows, keeping its weights and sums in registers

local FITS = { float32 = true, bfloat16 = true, float16 = true, bool = true }
local MOST_PARAMETERS, WARP = 27, 32 -- a product adds five more

---Contiguous strides over the dimensions of `shape` that are not skipped.
---@param shape integer[]
---@param skipped table<integer, boolean>
---@param unit integer
---@return integer[]
local function skipping(shape, skipped, unit)
  local stride = {}
  for d = #shape, 1, -1 do
    stride[d], unit = skipped[d] and 0 or unit, skipped[d] and unit or unit * shape[d]
  end
  return stride
end

---@alias Add fun(name: string|integer, v: View|false|nil, writes: boolean?, stride: integer[]?)

---For each kernel that can be a member, what its operands are. False refuses.
---@type table<string, fun(s: Step, member: Member, add: Add): boolean?>
local DESCRIBE = {}

function DESCRIBE.elementwise(s, _, add)
  for i, v in ipairs(s.inputs) do
    add(i, v)
  end
  add("out", s.outputs[1], true)
end

function DESCRIBE.dropout(s, member, add)
  add("x", s.inputs[1])
  add("place", nil, false, (view.row_major(member.shape)))
  add("out", s.outputs[1], true)
end

function DESCRIBE.norm(s, member, add)
  member.is_rowwise = true
  add("x", s.inputs[1])
  add("weight", s.inputs[2])
  add("bias", s.inputs[3] or false)
  add("out", s.outputs[1], true)
  add("stats", s.outputs[2], true, skipping(member.shape, { [#member.shape] = true }, 2))
end

function DESCRIBE.norm_backward(s, member, add)
  member.is_rowwise, member.sums = true, s.outputs[2].shape[1]
  add("x", s.inputs[1])
  add("upstream", s.inputs[2])
  add("weight", s.inputs[3])
  add("stats", s.inputs[4], false, skipping(member.shape, { [#member.shape] = true }, 2))
  add("out", s.outputs[1], true)
end

function DESCRIBE.rope(s, member, add)
  member.is_rowwise = true
  local angles = s.inputs[2]
  add("x", s.inputs[1])
  add(
    "angles",
    angles,
    false,
    view.broadcast({ shape = angles.shape, stride = { angles.shape[2], 0 } }, member.shape)
  )
  add("out", s.outputs[1], true)
  return s.attrs[1] == 0 and angles.offset % 8 == 0 -- not interleaved
end

function DESCRIBE.scatter(s, member, add)
  if not s.is_checked then return false end
  member.shape = s.inputs[2].shape
  add("x", s.inputs[2])
  add("out", s.inputs[3], true, s.inputs[3].stride)
end

function DESCRIBE.reduce(s, member, add)
  local reduced = {}
  for i = 3, #s.attrs do
    reduced[s.attrs[i]] = true
  end
  member.shape, member.sums = s.inputs[1].shape, 1
  add("x", s.inputs[1])
  add("total", s.outputs[1], true, skipping(member.shape, reduced, 1))
  return s.op == "sum" and view.count(s.outputs[1]) >= WARP
end

---@param s Step
---@return Member?
function chain.member(s)
  local describe = s.device ~= "cpu" and s.compute == "float32" and DESCRIBE[s.kernel]
  if not describe then return end
  local shape = s.outputs[1] and s.outputs[1].shape
  local member, fits = { step = s, shape = shape, operands = {}, list = {} }, true
  local accepts = describe(s, member, function(name, v, writes, stride)
    if v == false then return end
    fits = fits and (not v or FITS[v.dtype])
    local operand = { view = v, writes = writes, is_apart = stride ~= nil }
    operand.stride = stride or view.broadcast(v --[[@as View]], member.shape)
    member.operands[name], member.list[#member.list + 1] = operand, operand
  end)
  if accepts == false or not fits then return end
  local _, count = view.row_major(member.shape)
  local is_wide = count > 1 and (not member.is_rowwise or member.shape[#member.shape] > 1)
  return is_wide and member or nil
end

---Has a member go through its elements as its `i`th operand lies in memory. False if it cannot.
---@param member Member|{ shape: integer[], list: Term[] }
---@param i integer
---@return boolean
function chain.arrange(member, i)
  local stride = {}
  for d, size in ipairs(member.shape) do
    stride[d] = size == 1 and math.huge or member.list[i].stride[d]
  end
  local order = view.order(stride)
  if member.is_rowwise and order[#order] ~= #order then return false end
  for _, operand in ipairs(member.list) do
    local words =
      { operand.view and operand.view.dtype or "", operand.view and operand.view.offset or "" }
    operand.walk = view.walk(member.shape, operand.stride, order)
    for _, dim in ipairs(operand.walk) do
      words[#words + 1] = dim.size .. "x" .. dim.stride
    end
    operand.key = table.concat(words, " ")
  end
  return true
end

---Whether no thread would need what another writes.
---@param members Member[]
---@param operands Term[]
---@return boolean
local function is_independent(members, operands)
  for _, a in ipairs(operands) do
    for _, b in ipairs(a.writes and operands or {}) do
      local meets = a ~= b
        and b.view
        and a.view.buffer == b.view.buffer
        and view.overlap(a.view, b.view)
      if meets and (a.is_apart or b.is_apart or a.key ~= b.key) then return false end
    end
  end
  for _, member in ipairs(members) do
    local sums = member.step.kernel == "norm_backward" and member.step.outputs[2].buffer
    for _, operand in ipairs(sums and operands or {}) do
      if operand.view and operand.view.buffer == sums then return false end
    end
  end
  return true
end

---@param a integer
---@param b integer
---@return integer
local function common_factor(a, b) return b == 0 and a or common_factor(b, a % b) end

---@param members Member[]
---@param operands Term[]
---@param fixed integer? the only one that will do
---@return integer?
local function width_of(members, operands, fixed)
  local widest = 0
  for _, operand in ipairs(operands) do
    local last = operand.walk[#operand.walk]
    if last.stride > 1 then return end
    widest = common_factor(widest, last.size)
  end
  for _, member in ipairs(members) do
    local total = member.operands.total and member.operands.total.walk
    if total and (#total ~= 2 or total[1].stride ~= 0) then return end
    local needed = member.is_rowwise and member.shape[#member.shape] or total and total[2].size
    if needed and (needed ~= (fixed or needed) or widest % needed ~= 0) then return end
    fixed = fixed or needed or nil
  end
  if not fixed or widest % fixed == 0 then return fixed or widest end
end

---@param operands Term[]
---@param width integer
---@param pack integer
---@return boolean
function chain.is_aligned(operands, width, pack)
  for _, operand in ipairs(operands) do
    local walk = operand.walk
    if walk[#walk].stride == 1 then
      if operand.view and operand.view.offset % pack ~= 0 then return false end
      for d = 1, #walk - 1 do
        if walk[d].stride % pack ~= 0 then return false end
      end
    end
  end
  return width % pack == 0
end

---@param packs integer
---@param is_rowwise boolean
---@param has_sums boolean
---@return integer
local function team_for(packs, is_rowwise, has_sums)
  if packs <= WARP then return 2 ^ math.ceil(math.log(packs, 2)) end
  if is_rowwise then return math.ceil(packs / WARP) * WARP end
  local team = has_sums and WARP or 256
  while team > WARP and packs % team ~= 0 and packs < 16 * team do
    team = team / 2
  end
  return team
end

---How the members, which are arranged, can be one kernel.
---@param members Member[]
---@param wanted integer? its width
---@return Layout?
function chain.layout(members, wanted)
  local operands, is_rowwise, has_sums, turns, parameters = {}, false, false, false, 0
  local _, count = view.row_major(members[1].shape)
  for _, member in ipairs(members) do
    if select(2, view.row_major(member.shape)) ~= count then return end
    is_rowwise, has_sums =
      is_rowwise or member.is_rowwise == true, has_sums or (member.sums or 0) > 0
    turns = turns or member.step.kernel == "rope"
    parameters = parameters
      + math.max(#member.step.inputs, #member.list - 1)
      + (member.sums or 0)
      + (member.step.kernel == "dropout" and 3 or 0)
    for _, operand in ipairs(member.list) do
      operands[#operands + 1] = operand
    end
  end
  local width = parameters + #members <= MOST_PARAMETERS
    and is_independent(members, operands)
    and width_of(members, operands, wanted)
  if not width then return end
  local best
  -- With sums to keep beside a row, small packs spare registers.
  for _, pack in ipairs(is_rowwise and has_sums and { 4, 8, 1 } or { 8, 4, 1 }) do
    local packs = width / pack
    local team = chain.is_aligned(operands, width, pack) and team_for(packs, is_rowwise, has_sums)
    local fits = team
      and team <= 1024
      and (not turns or team == packs and team <= WARP and team > 1)
    local tiles = fits and math.ceil(packs / team)
    if
      fits
      and (not best or pack > 1 and 1.1 * team * tiles * pack < best.team * best.tiles * best.pack)
    then
      local loops = is_rowwise or has_sums
      local teams = math.max(math.floor((loops and 384 or 256) / team), 1)
      best = {
        rows = count / width,
        width = width,
        pack = pack,
        team = team,
        teams = teams,
        tiles = tiles,
        loops = loops,
        parameters = parameters + #members + 1,
      }
    end
  end
  return best
end

return chain
