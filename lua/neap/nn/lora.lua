-- A Linear with a low-rank change beside it. A matrix that is several fused ones has a change for
-- each: P pieces of rank R, from I inputs to O outputs.
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"

---Rows of a matrix that have a change of their own.
---@class neap.Piece
---@field index integer among the matrices that were fused
---@field before integer rows above them
---@field rows integer

---The pieces' second factors, each in its own rows and columns, so that one GEMM applies them all.
---@param self Module
---@return Tensor [O, P R]
local function spread(self)
  local outputs, columns, done = #self.base.weight, {}, 0
  for i, piece in ipairs(self.pieces) do
    local after = outputs - piece.before - piece.rows
    columns[i] = self.up.weight:narrow(1, done + 1, piece.rows):pad(1, piece.before, after)
    done = done + piece.rows
  end
  return neap.cat(columns, 2) * self.scale
end

local LoRA = module.builtin(
  "LoRA",
  layer.unary("LoRA", function(self, x)
    if not self.is_on then return self.base(x) end
    local dtype = self.base.weight.dtype
    local kept = self.training and self.dropout > 0 and neap.dropout(x, self.dropout) or x
    local across = self.base.across -- a split layer's change is split in the same dimension
    local first = across and across.dim == 2 and across or neap
    local second = across and across.dim == 1 and across or neap
    local narrow = first.linear(kept, self.down.weight:to(dtype))
    return self.base(x) + second.linear(narrow, spread(self):to(dtype))
  end)
)

LoRA.per_token = true -- so that `log_probs` may give a head its rows in pieces

---@param base Module a Linear
---@param pieces neap.Piece[]
---@param options { rank: integer, scale: number, dropout: number }
function LoRA:init(base, pieces, options)
  local inputs, rows = base.weight:size(2), 0
  for _, piece in ipairs(pieces) do
    rows = rows + piece.rows
  end
  local dtype = base.weight.dtype == "float64" and "float64" or "float32"
  local placed = { device = base.weight.device, dtype = dtype }
  self.base, self.pieces, self.training = base, pieces, base.training
  self.scale, self.dropout, self.is_on = options.scale, options.dropout, true
  self.down = { weight = layer.uniform({ #pieces * options.rank, inputs }, inputs ^ -0.5, placed) }
  self.up = { weight = layer.constant({ rows, options.rank }, 0, placed) }
  module.guard_settings(self, "rank alpha")
end

---@param given Tensor|Quantized|nil the base's weight by default
---@return Tensor weight [O, I], with the change added
function LoRA:merged(given)
  local weight = given or self.base.weight
  if not neap.is_tensor(weight) then weight = weight:dequantize() end
  return (weight + spread(self):matmul(self.down.weight)):to(weight.dtype)
end

---Views of one piece's factors.
---@param i integer
---@return Tensor down [R, I]
---@return Tensor up [its rows, R]
function LoRA:factors(i)
  local rank, done = self.up.weight:size(2), 0
  for earlier = 1, i - 1 do
    done = done + self.pieces[earlier].rows
  end
  return self.down.weight:detach():narrow(1, (i - 1) * rank + 1, rank),
    self.up.weight:detach():narrow(1, done + 1, self.pieces[i].rows)
end

return LoRA
