-- Makes the ranks' copies of a model and its optimizers the same, and keeps them so.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local generator = require "neap.base.generator"
local gradients = require "neap.distributed.gradients"
local groups = require "neap.distributed.groups"
local job = require "neap.distributed.job"
local lockstep = require "neap.distributed.lockstep"
local module = require "neap.nn.module"
local replicas = require "neap.optim.replicas"
local shards = require "neap.distributed.shards"
local tape = require "neap.ops.tape"
local tracing = require "neap.base.tracing"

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
---@field tensors Tensor[] with no history, and not sharded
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
  if not core.keeper(x) then table.insert(self.tensors, x:detach()) end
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
---@param rows table<Tensor, neap.ShardRows>? if the optimizer is sharded
---@return Replicas
local function replicas_of(names, buffers, rows)
  local function finish(updated)
    if not rows and #buffers == 0 then return end
    local lines, layouts, detached = { "an optimizer's step" }, {}, {}
    for i, weight in ipairs(updated) do
      lines[i + 1], layouts[i] = "an update of " .. names[weight], rows and rows[weight]
    end
    job.agree(table.concat(lines, "\n"))
    shards.send("broadcast", layouts, updated)
    for i, buffer in ipairs(buffers) do
      detached[i] = buffer:detach()
    end
    job.run("broadcast", detached, 0)
  end
  local function whole(weight, part) -- on the CPU, which has the memory for it
    if not rows then return part:clone() end
    job.agree("a sharded optimizer's state_dict, at a slot of " .. job.describe(weight))
    return rows[weight]:join(part:to "cpu", weight.shape)
  end
  return {
    check = function(weights)
      for _, weight in ipairs(weights) do
        if not names[weight] then
          check.fail("step", "a parameter was added after distributed.parallel; call that again")
        end
      end
    end,
    part = function(weight, x) return rows and rows[weight]:of(x, job.rank) or x end,
    whole = whole,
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
---@param optimizers Optimizer[]
---@param options table<string, any>
---@return Inventory of what every rank now has alike
local function match_ranks(model, optimizers, options)
  local title = ("parallel with shard = %s, bucket_bytes = %.14g"):format(
    options.shard,
    options.bucket_bytes
  )
  local all =
    { lines = { title }, tensors = {}, weights = {}, names = {}, buffers = {}, states = {} }
  for _, option in ipairs { "shard_gradients", "shard_weights", "replicas", "tensor_parallel" } do
    table.insert(all.lines, ("parallel with %s = %s"):format(option, options[option]))
  end
  for _, name in ipairs(check.sorted_keys(options.split or {})) do
    table.insert(all.lines, ("parallel with %s split by %s"):format(name, options.split[name]))
  end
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
  return all
end

---@param model Module
---@param all Inventory
---@param mesh neap.Mesh
---@param named table<string, string>
local function shard_weights(model, all, mesh, named)
  local Layout, weights = require "neap.distributed.layout", require "neap.distributed.weights"
  local splitting, entries = require "neap.distributed.splitting"(model, mesh.tensor, named), {}
  for i, weight in ipairs(all.weights) do
    weights.place(weight, all.names[weight], Layout.new(mesh, splitting.cuts[weight]))
    entries[i] = { all.names[weight], weight }
  end
  weights.label(entries)
  splitting:install(model)
end

---Has each rank keep some rows of a parameter's gradient, or with none given, all.
---@param weight Tensor
---@param name string
---@param rows neap.ShardRows?
local function shard_gradient(weight, name, rows)
  local grad = weight.grad and absent.present(weight.grad)
  absent.shares[weight] = nil
  if rows then
    local part = rows:of(weight, job.rank)
    part.requires_grad = true
    absent.shares[weight] = require("neap.distributed.share").new(name, rows, weight.shape, part)
  end
  weight.grad = grad
end

---Every rank keeps the whole of each weight.
---@param all Inventory
---@param dealt table<Tensor, neap.ShardRows>[] by each sharded optimizer
---@param options { shard_gradients: boolean, bucket_bytes: integer }
local function replicate_weights(all, dealt, options)
  if absent.any(all.weights) then
    check.fail("parallel", "the model is sharded, so give shard_weights or tensor_parallel")
  end
  for _, weight in ipairs(all.weights) do
    local owners = {}
    for _, rows in ipairs(options.shard_gradients and dealt or {}) do
      owners[#owners + 1] = rows[weight]
    end
    shard_gradient(weight, all.names[weight], #owners == 1 and owners[1] or nil)
    gradients.add(all.names[weight], weight, options.bucket_bytes)
  end
  tape.observe(gradients.observer)
end

---@param model Module
---@param given Optimizer|Optimizer[]
---@param options table<string, any> see `distributed.parallel`
return function(model, given, options)
  local optimizers = tracing.optimizers[given] and { given } or given
  check_arguments(model, optimizers)
  local all = job.is_launched and match_ranks(model, optimizers, options)
  local mesh, dealt = groups.for_training(options), {}
  if not all then return end
  for i, opt in ipairs((options.shard or options.shard_gradients) and optimizers or {}) do
    dealt[i] = shards.deal(weights_of(opt), tracing.optimizers[opt].needs_whole)
  end
  if mesh then
    shard_weights(model, all, mesh, options.split or {})
  else
    replicate_weights(all, dealt, options)
  end
  for i, opt in ipairs(optimizers) do
    replicas.attach(opt, replicas_of(all.names, all.buffers, dealt[i]))
    opt:load_state_dict(all.states[i])
  end
  generator.lane = job.data.rank - 1
  lockstep.begin(job)
  tracing.revision = tracing.revision + 1
end
