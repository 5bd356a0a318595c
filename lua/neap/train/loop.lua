-- The loop of a training job: it resumes, steps, validates, logs, and saves when it is time or when
-- a signal asks it to stop.
local check = require "neap.base.check"
local checkpoint = require "neap.io.checkpoint"
local core = require "neap.core"
local job = require "neap.distributed.job"
local lockstep = require "neap.distributed.lockstep"
local neap = require "neap.ops"
local signals = require "neap.train.signals"
local storage = require "neap.io"

-- Reading a metric waits for the GPU, so steps are queued for this long before theirs are read.
local READ_SECONDS = 0.1

---@alias neap.Metrics table<string, number>

---What a job tells its `on_event`.
---@class neap.Event
---@field kind "note"|"prepare"|"record"|"start"|"step"|"validation"|"save"
---@field text string? of a note, or the summary at the start
---@field step integer? the steps that are done, or the bytes prepared, or the records read
---@field steps integer? how many there are
---@field metrics neap.Metrics?
---@field path string? of the checkpoint

---@class neap.Outcome
---@field step integer the last that was done
---@field validation neap.Metrics? the latest
---@field best number? the lowest validation loss
---@field signal integer? that stopped the job

---@class neap.Loop: neap.Outcome
---@field options table<string, any> see `train.loop`
---@field log neap.Log?
---@field unread table<string, number|Tensor>[] the metrics of the latest steps
---@field read_at number
---@field saved_at number
---@field saved_step integer?
---@field length integer of the run, as the checkpoint has it
---@field timed_from number? moved on by each pause; nil until the first step has compiled
---@field timed_tokens number
local Loop = {}
Loop.__index = Loop

---@param event neap.Event
function Loop:tell(event)
  event.step, event.steps = event.step or self.step, self.options.steps
  if job.rank == 1 and self.options.on_event then self.options.on_event(event) end
end

---@param step integer
---@param metrics neap.Metrics
---@param suffix string
function Loop:write_log(step, metrics, suffix)
  if not self.log then return end
  local values = {}
  for name, value in pairs(metrics) do
    values[name == "lr" and name or name .. suffix] = value
  end
  self.log:write(step, values)
end

---Raises unless every metric is finite, so that a run that has diverged replaces no checkpoint.
---@param step integer
---@param given table<string, any> numbers and tensors
---@return neap.Metrics
function Loop:numbers_of(step, given)
  local metrics = {}
  for _, name in ipairs(check.sorted_keys(check.argument("train", "the metrics", "table", given))) do
    local value = check.is_tensor(given[name]) and given[name]:item() or given[name]
    metrics[name] = check.argument("train", name, "number", value)
    if value - value ~= 0 then
      local kept = self.saved_step and ("the checkpoint of step %d is kept"):format(self.saved_step)
      local message = "%s is %s at step %d, so %s; try a lower learning rate"
      check.fail(
        "train",
        message,
        name,
        value ~= value and "NaN" or "infinite",
        step,
        kept or "nothing was saved"
      )
    end
  end
  return metrics
end

function Loop:read_metrics()
  local before, list = self.step - #self.unread, {}
  for i, given in ipairs(self.unread) do
    list[i] = self:numbers_of(before + i, given)
    self.timed_tokens = self.timed_tokens + (self.timed_from and list[i].tokens or 0)
  end
  self.unread, self.read_at = {}, core.clock()
  local speed = self.timed_tokens > 0 and self.timed_tokens / (self.read_at - self.timed_from)
  self.timed_from = self.timed_from or list[1] and self.read_at
  for i, metrics in ipairs(list) do
    metrics.tokens, metrics.tokens_per_second = nil, speed or nil
    metrics.share_of_peak = speed and self.options.peak and speed / self.options.peak or nil
    self:write_log(before + i, metrics, "/training")
    self:tell { kind = "step", step = before + i, metrics = metrics }
  end
end

---Calls a method once the steps so far have ended, and leaves its time out of the speed.
---@param method fun(self: neap.Loop)
function Loop:pause(method)
  self:read_metrics()
  local started = core.clock()
  method(self)
  self.timed_from = self.timed_from and self.timed_from + core.clock() - started
end

function Loop:validate()
  local model = self.options.model
  model:eval()
  local ok, given = pcall(neap.no_grad, self.options.validate)
  model:train()
  self.validation = self:numbers_of(self.step, check.conclude(ok, given))
  self.best = math.min(self.best or math.huge, self.validation.loss or math.huge)
  self:write_log(self.step, self.validation, "/validation")
  self:tell { kind = "validation", metrics = self.validation }
end

---@return table<string, any> what a checkpoint restores, or must agree with
function Loop:state()
  local state = { settings = self.options.settings }
  for name, object in pairs(self.options.state or { model = self.options.model }) do
    state[name] = object
  end
  return state
end

function Loop:save()
  local options, values = self.options, self:state()
  values.step, values.steps, values.best = self.step, self.length, self.best or math.huge
  values.notes = options.notes
  if options.checkpoint then
    storage.checkpoint.save(options.checkpoint, values)
    self.saved_step = self.step
  end
  if options.on_save then lockstep.on_first("on_save", options.on_save) end
  self.saved_at = core.clock()
  if options.checkpoint then self:tell { kind = "save", path = options.checkpoint } end
end

function Loop:resume()
  local path = self.options.checkpoint
  local saved = path and storage.checkpoint.resume(path, self:state())
  self.length = self.options.steps
  if saved then
    self.step = check.argument("train", path .. "'s step", "count", saved.step)
    self.saved_step, self.best = self.step, saved.best
    if self.step > self.length then
      local text = "%s is at step %d, which is past %d, so no step is taken"
      self:tell { kind = "note", text = text:format(path, self.step, self.length) }
      self.length = saved.steps or self.step
    end
  elseif path then
    checkpoint.probe(path)
  end
end

---Takes one step, and does what is due after it. Each rank has its own clock and signals, so they vote.
function Loop:advance()
  local options = self.options
  self.unread[#self.unread + 1] = options.step(self.step + 1) or {}
  self.step = self.step + 1
  local now = core.clock()
  local votes = { signals.pending() or 0, now - self.saved_at >= options.save_seconds and 1 or 0 }
  votes = job.size > 1 and job.most(votes) or votes
  self.signal = votes[1] > 0 and self.step < options.steps and votes[1] or nil
  if not self.timed_from or now - self.read_at >= READ_SECONDS then self:read_metrics() end
  if self.step == options.steps then return end
  local function is_due(period) return period and self.step % period == 0 end
  if options.validate and is_due(options.validate_steps) then self:pause(Loop.validate) end
  if not self.signal and (votes[2] > 0 or is_due(options.save_steps)) then self:pause(Loop.save) end
end

function Loop:run()
  local options = self.options
  self:tell { kind = "start", text = options.summary, path = self.saved_step and options.checkpoint }
  if options.validate and options.validate_first and self.step == 0 then self:validate() end
  options.model:train()
  while self.step < options.steps and not self.signal do
    self:advance()
  end
  if options.validate and not self.signal then self:pause(Loop.validate) end
  self:pause(Loop.save)
end

---@param options table<string, any> see `train.loop`
---@return neap.Outcome
return function(options)
  job.join()
  local self = setmetatable({ options = options, step = 0, unread = {}, timed_tokens = 0 }, Loop)
  self:resume()
  self.log = options.log and job.rank == 1 and storage.tensorboard(options.log) or nil
  self.read_at, self.saved_at = core.clock(), core.clock()
  local ok, problem = pcall(signals.catching, self.run, self)
  if self.log then self.log:close() end
  check.conclude(ok, problem)
  options.model:eval()
  return { step = self.step, validation = self.validation, best = self.best, signal = self.signal }
end
