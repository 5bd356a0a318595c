-- A mixture of experts that drops no token. N tokens each make K choices among G experts.
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local layer = require "neap.nn.layer"
local neap = require "neap.ops"
local routing = require "neap.ops.routing"
local Linear = require("neap.nn.basic").Linear

---@class neap.nn.experts
local M = {}

local spread, collect = routing.spread, routing.collect

---@param self Module
---@param width integer
---@param hidden integer
---@param experts integer
---@param options table<string, any>
local function init(self, width, hidden, experts, options)
  if options.top_k > experts then
    check.fail("MoE", "top_k is %d, but there are only %d experts", options.top_k, experts)
  end
  self.top_k = options.top_k
  self.normalize = options.normalize or options.normalize == nil and options.top_k > 1
  self.router = Linear(width, experts, layer.inherit(options, { bias = false }))
  self.up = layer.uniform({ experts, width, 2 * hidden }, 1 / math.sqrt(width), options)
  self.down = layer.uniform({ experts, hidden, width }, 1 / math.sqrt(hidden), options)
end

---@param self Module
---@param rows Tensor [N, width]
---@param gates Tensor [N, K]
---@param chosen Tensor [N, K]
---@param counts Tensor [G]
---@return Tensor
local function mix(self, rows, gates, chosen, counts)
  local order = chosen:flatten():argsort()
  local turns = neap.arange(1, #order, { device = rows.device })
  local places = neap.zeros_like(order):scatter(1, order, turns)
  local owners = (order - 1):floor_divide(chosen:size(2)) + 1
  local sorted = spread(rows, owners, places:view(chosen.shape))
  local gate, value = sorted:grouped_matmul(self.up, counts):chunk(2, -1)
  local shares = spread(gates:flatten(), order, places:unsqueeze(2)):unsqueeze(2)
  local hidden = (neap.swiglu(gate, value) * shares):to(gate.dtype)
  return collect(hidden:grouped_matmul(self.down, counts), owners, places:view(chosen.shape))
end

---@param self Module
---@param x Tensor [..., width]
---@return Tensor y of the same shape
---@return Tensor balance a loss that is 1 if the experts are used evenly
local function forward(self, x)
  local shape, width = check.argument("MoE", "x", "tensor", x).shape, self.up:size(2)
  if shape[#shape] ~= width then
    check.fail("MoE", "x has shape %s; it must be [..., %d]", check.shape_text(shape), width)
  end
  local rows = x:reshape(x:numel() / width, width)
  local logits = self.router(rows)
  local chances = logits:to(dtype.compute(logits.dtype)):softmax(-1)
  local gates, chosen = chances:topk(self.top_k)
  if self.normalize then gates = gates / gates:sum(-1, { keepdim = true }) end
  local counts = chosen:bincount(#self.up)
  local y = mix(self, rows:to(logits.dtype), gates, chosen, counts)
  local pairings = math.max(#rows * chosen:numel(), 1)
  return y:view(shape), (chances:sum(1) * counts):sum() * (#self.up / pairings)
end

M.MoE = layer.unary_class(
  "MoE",
  "width:size hidden:size experts:size",
  { top_k = { "size", 2 }, normalize = { "boolean" } },
  init,
  forward
)

return M
