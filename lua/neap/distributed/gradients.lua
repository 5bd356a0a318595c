-- Averages the parameters' gradients over the ranks, in buckets, while backward runs.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local job = require "neap.distributed.job"
local streams = require "neap.cuda.streams"
local tracing = require "neap.tracing"

local M = {}

-- Every rank gives a parameter the same place in these. A model can still be collected.
local weights = setmetatable({}, { __mode = "v" }) ---@type Tensor[]
local names, bucket_bytes = {}, {}

local unsent = {} ---@type table<integer, boolean> the places that held passes have reached
local side_streams = {} ---@type table<string, Stream>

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
---@class Pass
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

-- On a GPU, the streams wait for each other only where they use the same gradient.
function Pass:send()
  local bucket, device = self.bucket, self.bucket[1] and self.bucket[1].device or "cpu"
  self.bucket, self.bytes = {}, 0
  if device == "cpu" then return job.run("all_reduce", bucket, job.WAYS.mean) end
  side_streams[device] = side_streams[device] or streams.Stream(device)
  side_streams[device]:run(job.run, "all_reduce", bucket, job.WAYS.mean)
end

---Sends what is ready. The order is fixed, so that it is the same on every rank.
function Pass:advance()
  if not self.queue then self:start() end
  while #self.queue > 0 and not self.is_open[self.queue[#self.queue]] do
    local i = table.remove(self.queue)
    local weight = self.weights[i]
    self.lacked[i] = not weight.grad
    if self.lacked[i] then weight.grad = weight:zeros_like() end
    if tracing.current then
      job.agree((self.lacked[i] and "no" or "a") .. " gradient for " .. names[i])
    end
    table.insert(self.bucket, weight.grad)
    self.bytes = self.bytes + weight:numel() * dtype.size[weight.dtype]
    if self.bytes >= bucket_bytes[i] then self:send() end
  end
end

function Pass:finish()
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

---@param y Tensor
---@param upstream Tensor?
---@param retain_graph boolean
---@param is_held boolean? a later pass will send what this one adds
local function backward(y, upstream, retain_graph, is_held)
  local pass = { weights = {}, reached = unsent, is_open = {}, lacked = {}, bucket = {}, bytes = 0 }
  local place_of, has_strangers = {}, false
  setmetatable(pass, Pass)
  for i, weight in pairs(weights) do
    pass.weights[i], place_of[select(2, core.identity(weight))] = weight, i
  end
  if not is_held then unsent = {} end
  core.backward(y, upstream, retain_graph, false, nil, function(leaf, is_final)
    local i = place_of[leaf]
    has_strangers = has_strangers or not i
    if i then
      pass.reached[i], pass.is_open[i] = true, not is_final
    end
    if i and is_final and not is_held then pass:advance() end
  end)
  -- A stranger may stand in for a parameter that is an argument. This has compile use the real one.
  for i = 1, has_strangers and tracing.current and #names or 0 do
    if pass.weights[i] then core.grad(pass.weights[i]) end
  end
  if not is_held then pass:finish() end
end

---@param ... any see above
function M.backward(...) core.keep(core.mark(), backward(...)) end

return M
