-- A product of one vector and a matrix, with the chain that makes the vector as its start; see
-- kernels/cuda/vector.cuh.
local chain = require "neap.compile.chain"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local new_writer = require "neap.compile.writer"
local view = require "neap.compile.ir.view"
local write_members = require "neap.compile.arithmetic"

local vector = {}

local SKELETON = [=[
__launch_bounds__($TEAM) NAME($PARAMETERS) {
  constexpr int N = 8;
  const int column = threadIdx.x * N;
  const bool is_inside = column < $WIDTH;
  [[maybe_unused]] Team<$TEAM, 1> team;
  Band<$TYPE, $TEAM, $HEIGHT, $LENGTH, $WIDTH, $STRIDE> band;
  int64_t top = blockIdx.x * $HEIGHT;
  admit_next();
  if ($FIXED) band.fetch($MATRIX, top);
  $EARLY
  await_earlier();
  if (!$FIXED) band.fetch($MATRIX, top);
  $BEFORE
  $BODY
  do {
    Stored<$RESULT, 1> total;
    if ($ACCUMULATES && band.has_result(top)) total.load($TARGET, top + threadIdx.x);
    const auto sums = band.multiply($VECTOR);
    const float bias = band.bias[0];
    if (top + $JUMP < $LENGTH && $LOOPS) band.fetch($MATRIX, top + $JUMP);
    total = Pack<1>{{band.add_up(sums) * $SCALE + bias + total[0]}};
    if (band.has_result(top)) total.store($TARGET, top + threadIdx.x);
  } while ($LOOPS && (top += $JUMP) < $LENGTH);
}
]=]

local PACK, WARP, DEEPEST = 8, 32, 8192
local STARTS = { elementwise = true, dropout = true, norm = true }

---@class Vector
---@field step Step the product
---@field members Member[] the chain, which may be empty
---@field x Term
---@field length integer of the result
---@field depth integer
---@field stride integer between the matrix's rows

---A product with no chain yet, if this kernel can take it.
---@param s Step
---@return Vector?
function vector.product(s)
  if s.kernel ~= "matmul" or s.device == "cpu" or s.compute ~= "float32" then return end
  local a, b, along = s.inputs[1], s.inputs[2], s.op == "linear" and 2 or 1
  local depth, stride = a.shape[#a.shape], b.stride[3 - along]
  local is_one_row = view.count(a) == depth and view.is_contiguous(a)
  if not is_one_row or #b.shape ~= 2 or b.stride[along] ~= 1 or view.count(b) == 0 then return end
  if depth > DEEPEST or (depth % PACK + stride % PACK + a.offset % PACK + b.offset % PACK) > 0 then
    return
  end
  local x = { view = view.of(a.buffer, { depth }, a.offset), stride = { 1 } }
  x.view.dtype = a.dtype
  chain.arrange({ shape = { depth }, list = { x } }, 1)
  return {
    step = s,
    members = {},
    x = x,
    length = b.shape[3 - along],
    depth = depth,
    stride = stride,
  }
end

---Whether a chain, which is arranged, can start a product. Every block runs it, so it must not
---write to anything that the kernel reads from memory.
---@param product Vector
---@param members Member[]
---@return boolean
function vector.can_start(product, members)
  local layout, s = chain.layout(members, product.depth), product.step
  if not layout or layout.rows ~= 1 then return false end
  local is_loaded, made, operands = {}, {}, {}
  for i = 2, #s.inputs do
    if s.inputs[i] then is_loaded[s.inputs[i].buffer] = true end
  end
  for _, member in ipairs(members) do
    if not STARTS[member.step.kernel] then return false end
    for _, operand in ipairs(member.list) do
      local buffer = operand.view and operand.view.buffer
      if buffer == s.outputs[1].buffer or operand.writes and is_loaded[buffer] then return false end
      if operand.writes then
        made[buffer] = operand.key
      elseif buffer and made[buffer] ~= operand.key then
        is_loaded[buffer] = true
      end
      operands[#operands + 1] = operand
    end
  end
  return made[product.x.view.buffer] == product.x.key
    and chain.is_aligned(operands, product.depth, PACK)
end

---How many rows a block holds at once, and how many blocks there are. A thread gives few
---registers to the matrix, so that the next kernels find room to start and fetch theirs.
---@param product Vector
---@param team integer
---@return integer height
---@return integer blocks
local function shape_blocks(product, team)
  local processors = select(5, core.describe(product.step.device))
  local registers = team > 512 and 16 or 32
  local height = registers * 4 / (PACK * dtype.size[product.x.view.dtype])
  while height > 2 and product.length / height < 0.9 * processors do
    height = height / 2
  end
  local resident = math.max(math.floor(2 ^ 16 / (team * (registers + 40))), 1)
  return height, math.min(math.ceil(product.length / height), processors * resident)
end

---@param product Vector
---@param is_needed fun(v: View): boolean
---@return Step[]
function vector.write(product, is_needed)
  local s, team = product.step, math.ceil(product.depth / PACK / WARP) * WARP
  local matrix, bias, out = s.inputs[2], s.inputs[3], s.outputs[1]
  local height, blocks = shape_blocks(product, team)
  local layout = { rows = 1, width = product.depth, team = team }
  local w = new_writer(layout, 1, is_needed)
  w.guard = "is_inside && blockIdx.x == 0"
  local name = write_members(w, product.members)
  local source = w:source(SKELETON, {
    VECTOR = w:pack(("is_inside ? %s : 0"):format(w:read(product.x))),
    MATRIX = w:parameter("const char *", "read", matrix)
      .. ", "
      .. (bias and w:parameter("const char *", "read", bias) or "nullptr"),
    FIXED = matrix.buffer.is_fixed and (not bias or bias.buffer.is_fixed) or "false",
    TARGET = w:parameter("char *", "written", out),
    SCALE = w:parameter("float", "float32", s.attrs[1]),
    ACCUMULATES = tostring(s.accumulates == true),
    TYPE = matrix.dtype,
    RESULT = out.dtype,
    HEIGHT = height,
    LENGTH = product.length,
    STRIDE = product.stride,
    JUMP = blocks * height,
    LOOPS = tostring(blocks * height < product.length),
  })
  name = ("%s%s 1 x %d x %d"):format(
    name == "" and "" or name .. "+",
    s.op,
    product.depth,
    product.length
  )
  local grid = { blocks = { blocks }, threads = { team } }
  return w:steps { name = name, device = s.device, header = "vector", source = source, grid = grid }
end

return vector
