-- The arithmetic of layers that are split across a group of ranks. Outside them, every rank of the
-- group has the same tensors, and the same gradients for them.
local Layout = require "neap.distributed.layout"
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local job = require "neap.distributed.job"
local levels = require "neap.base.levels"
local neap = require "neap.ops"
local weights = require "neap.distributed.weights"

local across = {}

---What a split layer calls in place of its op.
---@class neap.Across
---@field dim integer of the weight, that is cut
---@field linear fun(x: Tensor, weight: Tensor, bias: Tensor?): Tensor
---@field embedding (fun(ids: Tensor, weight: Tensor): Tensor)?
---@field own_logits (fun(x: Tensor, weight: Tensor, bias: Tensor?): Tensor)? of this rank's classes
---@field log_probs (fun(own_logits: Tensor, targets: Tensor): Tensor)?

---@param g Tensor
---@return Tensor g
local function first_order(g)
  if core.modes() then
    check.fail("gradients", "what is split across ranks has no second derivative")
  end
  return g
end

---Sums in place, unseen by the tape, so that each rank's term gets the sum's gradient.
---@param x Tensor which no op has saved
---@param group RankGroup
---@return Tensor x
local function summed(x, group)
  if not job.is_launched then return x end
  if levels.are_open() then
    check.fail("distributed", "what is split across ranks cannot be transformed")
  end
  job.agree("a sum across ranks of " .. job.describe(x), group)
  job.run("all_reduce", { x:detach() }, job.WAYS.sum, group)
  if x.requires_grad then core.set_hook(x, first_order) end
  return x
end

---@param x Tensor of which each rank makes a different use
---@param group RankGroup
---@return Tensor x whose gradient is summed over those uses
local function fanned(x, group)
  if not (x.requires_grad and core.modes()) then return x end
  local own = x:view(x.shape)
  core.set_hook(own, function(g) return summed(first_order(g), group) end)
  return own
end

---This rank's slice of a layer's weight, or of a tensor that stands in for one.
---@param weight Tensor
---@param cut neap.Cut
---@param group RankGroup
---@return Tensor
local function slice_of(weight, cut, group)
  if job.size / job.data.size % group.size ~= 0 then
    local format = "a layer is split across %d ranks, to which a later call gave different rows; %s"
    check.fail("parallel", format, group.size, "make the call with tensor_parallel last")
  end
  local slice = weights.slices[weight]
  if not slice then return Layout.slice(fanned(weight, group), cut, group) end
  if core.hook(weight) then
    check.fail(
      "parallel",
      "%s is split across ranks, and can have no hook",
      absent.source(slice).name
    )
  end
  slice.requires_grad = weight.requires_grad
  return slice
end

---@param group RankGroup
---@return fun(x: Tensor): Tensor that joins the ranks' last dimensions
local function joiner(group)
  return neap.custom {
    forward = function(x)
      job.agree("a gather across ranks of " .. job.describe(x), group)
      local mark, all = core.mark(), job.deal("all_gather", { x:unsqueeze(1) }, group)[1]
      return core.keep(mark, neap.cat({ all:chunk(group.size, 1) }, -1):squeeze(1))
    end,
    backward = function(g, _, x) return g:narrow(-1, (group.rank - 1) * x:size(-1) + 1, x:size(-1)) end,
  }
end

---Raises on every rank if an id is outside 1..count, which its own slice could not tell it.
---@param ids Tensor
---@param count integer
local function check_ids(ids, count)
  neap.embedding(ids, neap.zeros({ count, 1 }, { device = ids.device }))
end

---@param ids Tensor
---@param count integer that each rank has
---@param group RankGroup
---@return Tensor places among this rank's, and 1 for the others'
---@return Tensor is_own
local function own_ids(ids, count, group)
  local places = ids:to "int64" - (group.rank - 1) * count
  local is_own = places:clamp(1, count):eq(places)
  return is_own:where(places, 1), is_own
end

---@param logits Tensor [..., V / ranks]
---@param targets Tensor [...]
---@param options { group: RankGroup, ignore: integer, reduction: string }
---@return Tensor
function across.cross_entropy(logits, targets, options)
  local group, reduction, rows = options.group, options.reduction, logits.shape
  local classes = table.remove(rows)
  if not classes or check.shape_text(rows) ~= check.shape_text(targets.shape) then
    local shapes = { check.shape_text(logits.shape), check.shape_text(targets.shape) }
    check.fail("cross_entropy", "logits of shape %s do not fit targets of %s", unpack(shapes))
  elseif not (dtype.is_float(logits.dtype) and dtype.is_integer(targets.dtype)) then
    check.fail("cross_entropy", "the logits must be floats, and the targets integers")
  elseif reduction ~= "mean" and reduction ~= "sum" and reduction ~= "none" then
    check.fail("cross_entropy", "reduction is '%s'; it must be 'mean', 'sum' or 'none'", reduction)
  end
  local counts = targets:to("int64"):ne(options.ignore)
  check_ids(counts:where(targets, 1), classes * group.size)
  local wide = logits:to(dtype.compute(logits.dtype))
  local top = wide:detach():max(-1, { keepdim = true })
  if job.is_launched then
    job.agree("cross_entropy across ranks of " .. job.describe(logits), group)
    job.run("all_reduce", { top }, job.WAYS.max, group)
  end
  local places, is_own = own_ids(targets, classes, group)
  local picked = wide:gather(-1, places:unsqueeze(-1)) - top
  local both = neap.stack { (wide - top):exp():sum(-1), is_own:where(picked:squeeze(-1), 0) }
  summed(both, group)
  local losses = counts:where(both[1]:log() - both[2], 0)
  if reduction == "none" then return losses end
  return reduction == "sum" and losses:sum() or losses:sum() / counts:sum():clamp(1)
end

---A layer that takes the whole input, and gives this rank's outputs.
---@param cut neap.Cut
---@param group RankGroup
---@return neap.Across
function across.outputs(cut, group)
  local function linear(x, weight, bias)
    local own_bias = bias and slice_of(bias, cut, group)
    return neap.linear(fanned(x, group), slice_of(weight, cut, group), own_bias)
  end
  return { dim = 1, linear = linear }
end

---A layer that takes this rank's inputs, and gives the whole output.
---@param cut neap.Cut
---@param group RankGroup
---@return neap.Across
function across.inputs(cut, group)
  local function linear(x, weight, bias)
    local y = summed(neap.linear(x, slice_of(weight, cut, group)), group)
    return bias and y + bias:to(y.dtype) or y
  end
  return { dim = 2, linear = linear }
end

---An embedding, or a layer that joins the ranks' outputs. A tied head is both.
---@param cut neap.Cut
---@param group RankGroup
---@return neap.Across
function across.joined(cut, group)
  local own_logits, join = across.outputs(cut, group).linear, joiner(group)
  local options = { group = group, ignore = -100, reduction = "none" }
  return {
    dim = 1,
    linear = function(...) return join(own_logits(...)) end,
    own_logits = own_logits,
    log_probs = function(logits, targets) return 0 - across.cross_entropy(logits, targets, options) end,
    embedding = function(ids, weight)
      check_ids(ids, #weight)
      local places, is_own = own_ids(ids, #weight / group.size, group)
      local rows = neap.embedding(places, slice_of(weight, cut, group))
      return summed(is_own:unsqueeze(-1):where(rows, 0), group)
    end,
  }
end

---@param x Tensor
---@param factor number
---@return Tensor x whose gradient is multiplied by that
local function steepened(x, factor)
  if not (x.requires_grad and core.modes()) then return x end
  local own = x:view(x.shape)
  core.set_hook(own, function(g) return g * factor end)
  return own
end

---What an attention layer needs in order to work on this rank's heads.
---@class neap.AcrossHeads
---@field size integer ranks that share the heads
---@field normed fun(norm: Module, x: Tensor): Tensor
---@field mask fun(mask: Tensor, heads: integer): Tensor

---@param group RankGroup
---@return neap.AcrossHeads
function across.heads(group)
  return {
    size = group.size,
    -- The ranks' gradients for the norm's weights are averaged, and these terms must add up.
    normed = function(norm, x) return steepened(norm(steepened(x, 1 / group.size)), group.size) end,
    mask = function(mask, heads)
      local own = fanned(mask, group)
      if mask.ndim < 3 or mask:size(-3) == 1 then return own end
      if mask:size(-3) ~= heads then
        check.fail("SelfAttention", "the mask has %d heads, not 1 or %d", mask:size(-3), heads)
      end
      return Layout.slice(own, { dim = -3, pieces = { heads } }, group)
    end,
  }
end

return across
