-- Averages the parameters' gradients over the ranks, in buckets, while backward runs.
local absent = require "neap.base.absent"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local job = require "neap.distributed.job"
local shards = require "neap.distributed.shards"
local tracing = require "neap.base.tracing"

local M = {}

-- Every rank gives a parameter the same place in these. A model can still be collected.
local weights = setmetatable({}, { __mode = "v" }) ---@type Tensor[]
local names, bucket_bytes = {}, {}

local unsent = {} ---@type table<integer, boolean> the places that partial passes have reached

local NO, YES, GONE = 0, 1, 2

---@param name string
---@param weight Tensor
---@param bytes integer that fill a bucket
function M.add(name, weight, bytes)
  local place = #names + 1
  for i, other in pairs(weights) do
    if other == weight then place = i end
  end
  weights[place], names[place], bucket_bytes[place] = weight, name, bytes
end

---One backward pass.
---@class Pass: PassObserver
---@field is_partial boolean a later pass will send what this one adds
---@field place_of table<integer, integer> by the number of a leaf
---@field has_strangers boolean? it has reached a leaf that is no parameter
---@field weights table<integer, Tensor>
---@field reached table<integer, boolean>
---@field is_open table<integer, boolean> more may be added to its gradient
---@field queue integer[]? the places that are yet to be sent; the last goes first
---@field lacked table<integer, boolean> for each that was sent, whether this rank had no gradient
---@field bucket Tensor[]
---@field bytes integer in that
local Pass = {}
Pass.__index = Pass

---The places that are in `set` on some rank. While recording, they must be so on every rank.
---@param set table<integer, boolean>
---@return boolean[]
function Pass:anywhere(set)
  local answers = {}
  for i = 1, #names do
    answers[i] = not self.weights[i] and GONE or set[i] and YES or NO
  end
  local found = {}
  for i, answer in ipairs(tracing.current and answers or job.most(answers)) do
    found[i] = answer == YES
  end
  return found
end

function Pass:start()
  job.agree(("a backward pass for %d parameters"):format(#names))
  self.queue = {}
  for i, is_wanted in ipairs(self:anywhere(self.reached)) do
    if is_wanted then table.insert(self.queue, i) end
  end
end

---Where gradients are sharded, each rank gets the mean of its own rows alone, and keeps no more.
---@param bucket Tensor[] parameters
local function average(bucket)
  local whole, dealt, layouts, owners = {}, {}, {}, {}
  for _, weight in ipairs(bucket) do
    local share = absent.shares[weight]
    table.insert(share and dealt or whole, core.grad(weight))
    if share then
      layouts[#dealt], owners[#dealt] = share.layout, share
      core.set_grad(weight, nil)
    end
  end
  job.run("all_reduce", whole, job.WAYS.mean)
  shards.send("average_to", layouts, dealt)
  for i, share in ipairs(owners) do
    share:accumulate(share.layout:take(dealt[i]))
  end
end

function Pass:send()
  local bucket = self.bucket
  self.bucket, self.bytes = {}, 0
  if bucket[1] then core.keep(core.mark(), job.aside(bucket[1].device, average, bucket)) end
end

---Sends what is ready. The order is fixed, so that it is the same on every rank.
function Pass:advance()
  if not self.queue then self:start() end
  while #self.queue > 0 and not self.is_open[self.queue[#self.queue]] do
    local i = table.remove(self.queue)
    local weight = self.weights[i]
    local mark, has_own = core.mark(), core.grad(weight) ~= nil
    self.lacked[i] = not (has_own or absent.holder(weight).grad)
    if not has_own then core.set_grad(weight, weight:zeros_like()) end
    core.keep(mark)
    if tracing.current then
      job.agree((self.lacked[i] and "no" or "a") .. " gradient for " .. names[i])
    end
    table.insert(self.bucket, weight)
    self.bytes = self.bytes + weight:numel() * dtype.size[weight.dtype]
    if self.bytes >= bucket_bytes[i] then self:send() end
  end
end

---@param number integer
---@param is_final boolean
function Pass:leaf(number, is_final)
  local i = self.place_of[number]
  if not i then
    self.has_strangers = true
    return
  end
  self.reached[i], self.is_open[i] = true, not is_final
  if is_final and not self.is_partial then self:advance() end
end

function Pass:finish()
  -- A stranger may be the traced tensor of a parameter that is an argument. Reading the
  -- parameters' gradients has compile use the real one.
  for i = 1, self.has_strangers and tracing.current and #names or 0 do
    if self.weights[i] then core.grad(self.weights[i]) end
  end
  if self.is_partial then return end
  self.is_open = {}
  self:advance()
  self:send()
  local had = {}
  for i, lacked in pairs(self.lacked) do
    had[i] = not lacked
  end
  for i, is_real in ipairs(self:anywhere(had)) do -- a rule may give no gradient on any rank
    if self.lacked[i] and not is_real then self.weights[i].grad = nil end
  end
end

---The observer of one backward pass.
---@param is_partial boolean
---@return Pass
function M.observer(is_partial)
  local pass = { weights = {}, reached = unsent, is_open = {}, lacked = {}, bucket = {}, bytes = 0 }
  pass.is_partial, pass.place_of = is_partial, {}
  for i, weight in pairs(weights) do
    if not absent.sharded(weight) then
      pass.weights[i], pass.place_of[select(2, core.identity(weight))] = weight, i
    end
  end
  if not is_partial then unsent = {} end
  return setmetatable(pass, Pass)
end

return M
