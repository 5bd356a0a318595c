-- This rank's share of a tensor, as the source behind an absent one.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local job = require "neap.distributed.job"
local lockstep = require "neap.distributed.lockstep"
local window = require "neap.distributed.window"

---@class neap.Shard: neap.Source
---@field layout neap.ShardLayout|neap.ShardRows
---@field part Tensor for a parameter, a leaf that holds this rank's part of the gradient
---@field name string
---@field number integer? of a parameter or its slice, the same on every rank
---@field block neap.Block?
---@field seen integer? the version of `part` when it was last read
local Share = {}
Share.__index = Share

---@type table<integer, neap.Shard>
local numbered, count = setmetatable({}, { __mode = "v" }), 0

---@param name string
---@param layout neap.ShardLayout|neap.ShardRows
---@param shape integer[]
---@param part Tensor
---@return neap.Shard
function Share.new(name, layout, shape, part)
  local self = { name = name, layout = layout, shape = shape, part = core.pin(part) }
  self.dtype, self.device = part.dtype, part.device
  return setmetatable(self, Share)
end

---Gives it the next number, as every rank must.
---@return neap.Shard self
function Share:enrol()
  count = count + 1
  self.number, numbered[count] = count, self
  return self
end

---@param dtype string
---@return string
function Share:describe(dtype)
  local format = "a gather of %s (sharded tensor %d) as %s %s"
  return format:format(self.name, self.number or 0, dtype, check.shape_text(self.shape))
end

---@param dtype string
---@param part Tensor? in place of its own
---@return Tensor
function Share:gather(dtype, part)
  job.agree(self:describe(dtype))
  return self.layout:join((part or self.part):detach():to(dtype), self.shape)
end

function lockstep.serve(number) numbered[number]:gather(numbered[number].dtype) end

---@param dtype string
---@param phase string?
---@return Tensor whole
---@return boolean? has_changed
function Share:read(dtype, phase)
  if job.is_alone and self.number then
    return lockstep.ask(self.number, self.gather, self, self.dtype):to(dtype)
  end
  if not (self.block and phase) then return self:gather(dtype) end
  local version, seen = core.version(self.part), self.seen
  if phase == "backward" and seen and version ~= seen then
    check.fail("backward", "%s has been changed in place since it was used", self.name)
  end
  self.seen = version
  return window.read(self, dtype, phase), seen and version ~= seen
end

---@param whole Tensor
function Share:store(whole)
  if job.is_alone then check.fail("distributed", "every rank must change %s", self.name) end
  self.part:detach():copy_(self.layout:take(whole))
end

---@param x Tensor of the whole's shape
---@return Tensor part
function Share:part_of(x)
  local other = absent.source(x)
  local is_alike = getmetatable(other) == Share
    and other.layout:key() == self.layout:key()
    and other:is_all(x)
  if is_alike then return other.part:detach() end
  return core.keep(core.mark(), self.layout:take(absent.present(x:detach())))
end

---@param x Tensor that it stands behind
---@return boolean whether that is the whole, and no other view of it
function Share:is_all(x)
  return core.is_contiguous(x) and check.shape_text(x.shape) == check.shape_text(self.shape)
end

---@param part Tensor like this one's
---@param role string by which ranks that gather different tensors of one weight find that out
---@return Tensor whole which is absent
function Share:around(part, role)
  local name = ("the %s of %s"):format(role, self.name)
  return absent.new(Share.new(name, self.layout, self.shape, core.share(part)))
end

---@param weight Tensor that it belongs to
---@return Tensor?
function Share:gradient(weight)
  local own = self.part.grad
  return own and self:around(own, "gradient") or core.grad(weight)
end

---@param weight Tensor that it belongs to
---@param grad Tensor?
function Share:set_gradient(weight, grad)
  core.set_grad(weight, grad) -- which checks it
  core.set_grad(weight, nil)
  self.part.grad = grad and self:part_of(grad)
end

---Follows a parameter of which only the gradient is sharded, once that has been moved or cast.
---@param weight Tensor
function Share:follow(weight)
  self.part, self.dtype, self.device =
    core.pin(self.layout:of(weight, job.rank)), weight.dtype, weight.device
  self.part.requires_grad = true
  self:set_gradient(weight, core.grad(weight))
end

---Adds to this rank's part of the gradient.
---@param grad Tensor that nothing else uses
function Share:accumulate(grad)
  local before = self.part.grad
  if before then before:add_(grad) end
  if not before then self.part.grad = grad end
end

---@param squares Tensor a float64 number, which this changes
---@return Tensor sum over the ranks
function Share.total(squares)
  job.agree "the norm of sharded gradients"
  job.run("all_reduce", { squares }, job.WAYS.sum)
  return squares
end

return Share
