-- What gives `generate` its next tokens: a cache and a compiled step, which reads a token and gives
-- the next one's logits, or else the model's forward on all the tokens so far.
-- Recording the step takes as long as a GPU needs for many tokens, so a model keeps its last one.
local Cache = require "neap.models.cache"
local compiling = require "neap.compile"
local core = require "neap.core"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local probe = require "neap.models.probe"
local transformer = require "neap.models.transformer"

local ROUNDING = 128 -- of the capacity, so that calls of about the same length share a decoder
local MOST_KEPT = 2 ^ 26 -- elements of a cache

---@class neap.Batch
---@field rows integer
---@field capacity integer tokens in a row
---@field is_ragged boolean whether the prompts differ in length
---@field device string

---@class neap.Job
---@field prompts Tensor[] on the CPU
---@field longest integer of them
---@field is_ragged boolean
---@field count integer the most new tokens
---@field modules Module[] the model and all under it
---@field may_cache boolean

---@class neap.Decoder
---@field key string what it was made for
---@field model Module
---@field batch neap.Batch
---@field cache neap.Cache
---@field passes_trial fun(ids: Tensor): boolean
---@field step neap.Step with the cache
local Decoder = {}
Decoder.__index = Decoder

---@alias neap.Step fun(ids: Tensor): Tensor from the last ids [B, 1] to the next logits [B, V]

---The model's decoder if it suits, or else a new one. Nobody else has it until it is kept again.
---@param model Module
---@param job neap.Job
---@return neap.Decoder
function Decoder.take(model, job)
  local last = rawget(model, transformer.DECODER)
  rawset(model, transformer.DECODER, nil)
  local batch = {
    rows = #job.prompts,
    capacity = math.ceil((job.longest + job.count) / ROUNDING) * ROUNDING,
    is_ragged = job.is_ragged,
    device = parts.device(model),
  }
  local key = ("%s %d %d %s %s"):format(
    tostring((select(2, core.modes()))),
    batch.rows,
    batch.capacity,
    batch.is_ragged,
    batch.device
  )
  if last and last.key == key then return last end
  if last then last.cache:free() end
  local cache = Cache.new(model, batch)
  return setmetatable({
    key = key,
    model = model,
    batch = batch,
    cache = cache,
    passes_trial = probe.new(model),
    step = compiling.compile(function(ids) return cache:advance(ids) end),
  }, Decoder)
end

function Decoder:keep()
  if self.cache:size() <= MOST_KEPT then rawset(self.model, transformer.DECODER, self) end
end

---@param job neap.Job
---@param modules Module[]
---@return boolean
function Decoder:can_cache(job, modules)
  local length = probe.length(self.model, modules)
  if not job.may_cache or not length then return job.may_cache end
  length = math.min(length, self.batch.capacity)
  return self.passes_trial(probe.ids(self.model, neap.cat(job.prompts), length))
end

---Starts with no cache. Rows of different lengths go through the model one by one, with no padding.
---@param job neap.Job
---@return Tensor logits
---@return neap.Step
function Decoder:start_plain(job)
  local groups = {}
  for i, ids in ipairs(job.is_ragged and job.prompts or { neap.stack(job.prompts) }) do
    groups[i] = core.pin(ids:to(self.batch.device):view(-1, ids:size(-1)))
  end
  local function forward()
    local logits = {}
    for i, ids in ipairs(groups) do
      logits[i] = probe.last_logits(self.model, ids)
    end
    return neap.cat(logits)
  end
  local function step(last)
    for i, ids in ipairs(groups) do
      groups[i] = core.pin(neap.cat({ ids, last:narrow(1, i, #ids) }, 2))
    end
    return forward()
  end
  return forward(), function(last) return core.keep(core.mark(), step(last)) end
end

---Makes a step that reads every token again once the rows pass the length at which rope changes.
---@param job neap.Job whose prompts have one length
---@param switch integer
---@return neap.Step
function Decoder:switching_step(job, switch)
  local columns = { core.pin(neap.stack(job.prompts)) }
  return function(ids)
    local length = job.longest + #columns
    if length > switch + 1 then return self.step(ids) end
    columns[#columns + 1] = core.pin(ids:to("cpu"):clone())
    if length <= switch then return self.step(ids) end
    local all, rows = neap.cat(columns, 2), {}
    for row = 1, #all do
      rows[row] = all[row]
    end
    return self.cache:start(rows, length)
  end
end

---Reads the prompts.
---@param job neap.Job
---@param modules Module[] the model and all under it
---@return Tensor logits [B, V], the first
---@return neap.Step
function Decoder:start(job, modules)
  parts.follow_config(self.model)
  local switch, crosses = parts.rope_switch(modules), false
  for _, ids in ipairs(switch and job.prompts or {}) do
    crosses = crosses or #ids <= switch and job.longest + job.count - 1 > switch
  end
  if crosses and job.is_ragged or not self:can_cache(job, modules) then
    return self:start_plain(job)
  end
  local step = crosses and self:switching_step(job, switch --[[@as integer]]) or self.step
  return self.cache:start(job.prompts, job.longest), step
end

return Decoder
