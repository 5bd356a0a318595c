-- Makes the ranks' copies of a model and its optimizers the same, and sets the hooks that keep them so.
local check = require "neap.base.check"
local core = require "neap.core"
local generator = require "neap.generator"
local gradients = require "neap.distributed.gradients"
local hooks = require "neap.distributed.hooks"
local job = require "neap.distributed.job"
local module = require "neap.nn.module"
local shards_of = require "neap.distributed.shards"
local tracing = require "neap.tracing"

local MOST_MESSAGE = 1024 -- bytes

---@param what string
---@param fn function
---@param ... any
local function on_first(what, fn, ...)
  core.synchronize() -- a fault on any rank's GPU must show first
  job.agree(what)
  local ok, problem = true, nil
  if job.rank == 1 then
    ok, problem = pcall(fn, ...)
  end
  local padded = (ok and "" or tostring(problem)) .. ("\0"):rep(MOST_MESSAGE)
  local message = string.char(unpack(job.most { padded:byte(1, MOST_MESSAGE) })):match "%Z*"
  if message ~= "" then error(problem or message, 0) end
end

---@param opt Optimizer
---@return Tensor[]
local function weights_of(opt)
  local weights = {}
  for _, group in ipairs(opt.groups) do
    for _, weight in ipairs(group.params) do
      weights[#weights + 1] = weight
    end
  end
  return weights
end

---What the ranks must have in common.
---@class Inventory
---@field lines string[] that describe it all
---@field tensors Tensor[] with no history
---@field weights Tensor[]
---@field names table<Tensor, string> of those
---@field buffers Tensor[]
---@field states table<string, Tensor>[] each optimizer's
local Inventory = {}
Inventory.__index = Inventory

---@param name string
---@param x Tensor
---@param note string?
function Inventory:add(name, x, note)
  table.insert(self.lines, ("%s as %s%s"):format(name, job.describe(x), note or ""))
  table.insert(self.tensors, x:detach())
end

---@param name string
---@param weight Tensor
function Inventory:add_weight(name, weight)
  self.weights[#self.weights + 1], self.names[weight] = weight, name
  self:add(name, weight, weight.requires_grad and "" or " (frozen)")
  if weight.grad then self:add("a gradient for " .. name, weight.grad) end
end

---@param model Module
function Inventory:add_model(model)
  for _, entry in ipairs(model:named_parameters()) do
    self:add_weight(entry[1], entry[2])
  end
  for _, entry in ipairs(module.named_buffers(model)) do
    self:add(entry[1], entry[2])
    table.insert(self.buffers, entry[2])
  end
end

---@param title string
---@param opt Optimizer
function Inventory:add_optimizer(title, opt)
  local method, state = tracing.optimizers[opt], opt:state_dict()
  for g, group in ipairs(opt.groups) do
    local owner = ("group %d of %s, %s,"):format(g, title, method.name)
    for _, key in ipairs(check.sorted_keys(method.options)) do
      local value = type(group[key]) == "table" and table.concat(group[key], ", ") or group[key]
      if key ~= "lr" then
        table.insert(self.lines, ("%s with %s = %s"):format(owner, key, value))
      end
    end
    for i, weight in ipairs(group.params) do
      if not self.names[weight] then
        self:add_weight(("parameter %d of %s"):format(i, owner), weight)
      end
      table.insert(self.lines, ("%s with %s"):format(owner, self.names[weight]))
    end
  end
  for _, key in ipairs(check.sorted_keys(state)) do
    self:add(("%s of %s"):format(key, title), state[key])
  end
  table.insert(self.states, state)
end

---@param names table<Tensor, string>
---@param buffers Tensor[] which a forward pass may have changed, differently on each rank
---@param shards Shards?
---@return Team
local function team_of(names, buffers, shards)
  local function finish(updated)
    if not shards and #buffers == 0 then return end
    local lines, detached = { "an optimizer's step" }, {}
    for i, weight in ipairs(updated) do
      lines[i + 1] = "an update of " .. names[weight]
    end
    job.agree(table.concat(lines, "\n"))
    if shards then shards:exchange(updated, updated) end
    for i, buffer in ipairs(buffers) do
      detached[i] = buffer:detach()
    end
    job.run("broadcast", detached, 0)
  end
  return {
    check = function(weights)
      for _, weight in ipairs(weights) do
        if not names[weight] then
          check.fail("step", "a parameter was added after distributed.parallel; call that again")
        end
      end
    end,
    part = function(weight, x) return shards and shards:rows(weight, x, job.rank) or x end,
    whole = function(weight, part) return shards and shards:gather(weight, part) or part:clone() end,
    finish = finish,
  }
end

---@param model any
---@param optimizers any[]
local function check_arguments(model, optimizers)
  if tracing.current then
    check.fail("parallel", "call it before compile's function, not inside")
  end
  if not module.is_module(model) then check.fail("parallel", "model must be a module") end
  for i = 1, math.max(#optimizers, 1) do
    if not tracing.optimizers[optimizers[i]] then
      check.fail("parallel", "the second argument must be an optimizer, or a list of them")
    end
  end
end

---@param model Module
---@param given Optimizer|Optimizer[]
---@param options { shard: boolean, bucket_bytes: integer }
return function(model, given, options)
  local optimizers = tracing.optimizers[given] and { given } or given
  check_arguments(model, optimizers)
  if not job.is_launched then return end
  local title = ("parallel with shard = %s, bucket_bytes = %.14g"):format(
    options.shard,
    options.bucket_bytes
  )
  local all =
    { lines = { title }, tensors = {}, weights = {}, names = {}, buffers = {}, states = {} }
  setmetatable(all, Inventory):add_model(model)
  for i, opt in ipairs(optimizers) do
    all:add_optimizer("optimizer " .. i, opt)
  end
  local random = generator.save()
  local counters = core.from_table({ random.seed, random.draws }, "int64")
  all:add("the random state", counters)
  job.agree(table.concat(all.lines, "\n"))
  job.run("broadcast", all.tensors, 0)

  generator.restore { seed = counters:item(1), draws = counters:item(2), keys = {} }
  generator.lane = job.rank - 1
  for _, weight in ipairs(all.weights) do
    gradients.add(all.names[weight], weight, options.bucket_bytes)
  end
  for i, opt in ipairs(optimizers) do
    local shards = options.shard and shards_of(weights_of(opt), tracing.optimizers[opt].needs_whole)
    hooks.teams[opt] = team_of(all.names, all.buffers, shards or nil)
    opt:load_state_dict(all.states[i])
  end
  hooks.backward, hooks.agree, hooks.on_first = gradients.backward, job.agree, on_first
  tracing.revision = tracing.revision + 1
end
