-- The log-probabilities of chosen classes, found a few rows at a time so that no more logits exist
-- at once. N rows of width C each have V logits.
local as_autocast = require "neap.ops.as_autocast"
local autograd = require "neap.ops.autograd"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"
local tracing = require "neap.base.tracing"

local cat, ops = require("neap.ops.shape").cat, core.ops

local log_probs = {}

local IGNORED, NO_REDUCTION = -100, 0
local FEWEST_ROWS = 256 -- of a piece, over which a GEMM spreads the cost of reading the weight
local MOST_PIECES = 1024
local HOST_LOGITS, DEVICE_LOGITS = 2 ^ 22, 2 ^ 27 -- of a piece

---@param logits Tensor [..., V]
---@param targets Tensor [...]
---@return Tensor
function log_probs.of_logits(logits, targets)
  return 0 - ops.cross_entropy(logits, targets, IGNORED, NO_REDUCTION, 0)
end

---Cuts rows and their targets into pieces of about one size.
---@param rows Tensor [N, C]
---@param targets Tensor [N]
---@param classes integer
---@return Tensor[] rows
---@return Tensor[] targets
local function pieces_of(rows, targets, classes)
  local logits = capabilities(rows.device).has_host_memory and HOST_LOGITS or DEVICE_LOGITS
  local most = math.max(math.floor(logits / classes / FEWEST_ROWS), 1) * FEWEST_ROWS
  local count = math.min(math.ceil(#rows / most), MOST_PIECES)
  if count < 2 then return { rows }, { targets } end
  local size = math.ceil(#rows / count / 16) * 16
  local sizes = {}
  for first = 1, #rows, size do
    sizes[#sizes + 1] = math.min(size, #rows + 1 - first)
  end
  return { rows:split(sizes, 1) }, { targets:split(sizes, 1) }
end

---@param list Tensor[]
---@return Tensor
local function joined(list) return list[2] and cat(list) or list[1] end

---For any head. Backward makes the logits again, but for the last piece's, which it needs first.
---@param head fun(rows: Tensor): Tensor
---@param classes integer
---@param rows Tensor [N, C]
---@param targets Tensor [N]
---@return Tensor
local function recomputed(head, classes, rows, targets)
  local function piece(x, ids) return core.keep(core.mark(), log_probs.of_logits(head(x), ids)) end
  local inputs, ids = pieces_of(rows, targets, classes)
  local results = {}
  for i, x in ipairs(inputs) do
    results[i] = i < #inputs and autograd.recompute(piece, x, ids[i]) or piece(x, ids[i])
  end
  return joined(results)
end

---@param x Tensor [N, C]
---@param weight Tensor [V, C]
---@param bias Tensor?
---@param targets Tensor [N]
---@return Tensor losses [N]
---@return Tensor derivatives [N, C] of each loss by its own row
local function with_derivatives(x, weight, bias, targets)
  local logits = ops.linear(x, weight, bias, 1)
  local losses, stats = ops.cross_entropy(logits, targets, IGNORED, NO_REDUCTION, 0)
  local g = ops.full(1, losses.dtype, x.device, #x)
  g = ops.cross_entropy_backward(logits, targets, stats, g, IGNORED, NO_REDUCTION, 0)
  return losses, ops.matmul(g, weight, nil, 1)
end

local attach = autograd.custom {
  forward = function(_, losses) return losses end,
  backward = function(g, _, rows, _, derivatives, weight, bias, targets)
    if not rule.is_recorded() then return g:unsqueeze(2) * derivatives end
    local function plain(x)
      return -log_probs.of_logits(ops.linear(x:to(weight.dtype), weight, bias, 1), targets)
    end
    return rule.through(g, { true }, plain, rows)
  end,
}

---A result depends on one row, so with a frozen head its derivative can be taken while the logits
---are at hand, and backward only scales it. That is two GEMMs, as when the logits are kept.
---@param rows Tensor [N, C]
---@param weight Tensor
---@param bias Tensor?
---@param targets Tensor [N]
---@return Tensor
local function frozen(rows, weight, bias, targets)
  local inputs, ids = pieces_of(rows:detach(), targets, #weight)
  local losses, derivatives = {}, {}
  for i, x in ipairs(inputs) do
    losses[i], derivatives[i] = core.keep(core.mark(), with_derivatives(x, weight, bias, ids[i]))
  end
  return 0 - attach(rows, joined(losses), joined(derivatives), weight, bias, targets)
end

---Calls `find` on the rows that have a target, if that can be read at no cost, and else on all.
---@param x Tensor [..., C]
---@param targets Tensor [...]
---@param find fun(rows: Tensor, targets: Tensor): Tensor
---@return Tensor
local function by_rows(x, targets, find)
  local shape = check.shape_text(targets.shape)
  if x.ndim == 0 or shape ~= check.shape_text { unpack(x.shape, 1, x.ndim - 1) } then
    local format = "the targets have shape %s; there must be one for each row of %s"
    check.fail("log_probs", format, shape, check.shape_text(x.shape))
  elseif not dtype.is_integer(targets.dtype) then
    check.fail("log_probs", "the targets are %s; they must be integers", targets.dtype)
  end
  local ids = targets:reshape(targets:numel()):to "int64"
  local rows = x:reshape(#ids, x:size(-1))
  local can_read = not (tracing.current or capabilities(x.device).has_streams)
    and core.level(ids) == 0
  local used = can_read and ids:ne(IGNORED):nonzero():squeeze(2)
  if not used or #used == #ids or #used == 0 then return find(rows, ids):view(targets.shape) end
  local found = find(rows:index_select(1, used), ids:index_select(1, used))
  return ops.full(0, found.dtype, x.device, #ids):index_copy(1, used, found):view(targets.shape)
end

---@param head fun(rows: Tensor): Tensor which treats each row alone
---@param classes integer about how many logits it gives for a row
---@param x Tensor [..., C]
---@param targets Tensor [...]
---@return Tensor
function log_probs.of_head(head, classes, x, targets)
  return by_rows(x, targets, function(rows, ids) return recomputed(head, classes, rows, ids) end)
end

---@param x Tensor [..., C]
---@param weight Tensor|Quantized [V, C]
---@param bias Tensor?
---@param targets Tensor [...]
---@return Tensor
function log_probs.of_linear(x, weight, bias, targets)
  if weight.ndim ~= 2 or x.ndim == 0 or x:size(-1) ~= weight:size(2) then
    local format = "x has shape %s and the weight has %s; they must be [..., C] and [V, C]"
    check.fail("log_probs", format, check.shape_text(x.shape), check.shape_text(weight.shape))
  end
  if check.is_quantized(weight) then
    ---@cast weight Quantized
    local linear = require("neap.ops.quantized").linear
    bias = bias and core.pin(core.share(bias))
    return log_probs.of_head(
      function(rows) return linear(rows, weight, bias) end,
      #weight,
      x,
      targets
    )
  end
  ---@cast weight Tensor
  local records = core.modes()
  local is_trained = records and (weight.requires_grad or bias and bias.requires_grad)
  if not (records and weight.requires_grad) then weight = as_autocast(weight) end -- once
  if records and x.requires_grad and not is_trained then
    return by_rows(x, targets, function(rows, ids) return frozen(rows, weight, bias, ids) end)
  end
  if is_trained then -- backward needs them after the caller has freed its temporaries
    weight, bias = core.pin(core.share(weight)), bias and core.pin(core.share(bias))
  end
  local function head(rows) return ops.linear(rows, weight, bias, 1) end
  return log_probs.of_head(head, #weight, x, targets)
end

return log_probs
