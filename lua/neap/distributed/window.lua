-- The weights that are gathered at one time: those of the block in use, and those of the next.
-- What a block needs, and which follows it, are learned from the last time that it was reached the
-- same way. So any module will do, and a wrong guess costs only time.
local core = require "neap.core"
local job = require "neap.distributed.job"
local tracing = require "neap.base.tracing"

local window = {}

---Parameters that are gathered together.
---@class neap.Block
---@field number integer
---@field has_matrix boolean? or else it is too light to hide a gather, and goes with the one before
---@field visits table<string, neap.BlockVisit> by the way in

---@class neap.Want
---@field share neap.Shard
---@field dtype string

---@class neap.BlockVisit
---@field block neap.Block
---@field phase string
---@field wants neap.Want[]
---@field next neap.BlockVisit?

---@alias neap.Held table<string, { whole: Tensor, version: integer, is_used: boolean? }>

---@class neap.Window
---@field current neap.BlockVisit?
---@field held neap.Held
---@field ahead neap.BlockVisit?
---@field early neap.Held for that
---@field lessons table<neap.Block, table<string, neap.BlockVisit>>? of a recording, in place of the blocks' own

---@type neap.Window
local eager = { held = {}, early = {} }

---@type table<Hooks, neap.Window>
local traced = setmetatable({}, { __mode = "k" })

---Ranks may record at different calls, so a recording learns only from its own first try.
---@return neap.Window
local function open()
  local hooks = tracing.current
  if not hooks then return eager end
  if not traced[hooks] then
    hooks.learns = hooks.lessons.visits == nil
    hooks.lessons.visits = hooks.lessons.visits or {}
    traced[hooks] = { held = {}, early = {}, lessons = hooks.lessons.visits }
  end
  return traced[hooks]
end

---@param want neap.Want
---@return string
local function key_of(want) return want.share.number .. want.dtype end

---@param held neap.Held
local function drop(held)
  for key, entry in pairs(held) do
    core.free(entry.whole)
    held[key] = nil
  end
end

---@param wants neap.Want[]
---@param held neap.Held
local function send(wants, held)
  local parts, groups = {}, {}
  for i, want in ipairs(wants) do
    parts[i], groups[i] = want.share.part:to(want.dtype), want.share.layout.group
  end
  for i, runs in ipairs(job.deal("all_gather", parts, groups)) do
    local share = wants[i].share
    local whole = core.pin(share.layout:finish(runs, share.shape))
    held[key_of(wants[i])] = { whole = whole, version = core.version(share.part) }
  end
end

---Gathers those of `wants` that are missing or out of date.
---@param wants neap.Want[]
---@param held neap.Held
local function gather(wants, held)
  local missing, lines = {}, {}
  for _, want in ipairs(wants) do
    local entry = held[key_of(want)]
    if not entry or entry.version ~= core.version(want.share.part) then
      if entry then core.free(entry.whole) end
      missing[#missing + 1], held[key_of(want)] = want, nil
      lines[#missing] = want.share:describe(want.dtype)
    end
  end
  if not missing[1] then return end
  job.agree(table.concat(lines, "\n"))
  job.aside(missing[1].share.device, send, missing, held)
end

---@param self neap.Window
local function leave(self)
  local used = {}
  for _, want in ipairs(self.current and self.current.wants or {}) do
    used[#used + 1] = (self.held[key_of(want)] or {}).is_used and want or nil
  end
  if self.current then self.current.wants = used end
  self.current = nil
  drop(self.held)
end

---@param self neap.Window
---@param block neap.Block
---@param phase string
local function enter(self, block, phase)
  local before, visits = self.current, block.visits
  if self.lessons then
    visits = self.lessons[block] or {}
    self.lessons[block] = visits
  end
  local way = ("%s %d %d"):format(phase, before and before.block.number or 0, tracing.revision)
  visits[way] = visits[way] or { block = block, phase = phase, wants = {} }
  local visit = visits[way]
  leave(self)
  if before then before.next = visit end
  if self.ahead ~= visit then drop(self.early) end
  self.current, self.held, self.ahead, self.early = visit, self.early, visit.next, {}
  gather(visit.wants, self.held)
  for _, entry in pairs(self.held) do
    core.await_tensor(entry.whole)
  end
  if self.ahead then gather(self.ahead.wants, self.early) end
end

---@param share neap.Shard
---@param dtype string
---@param phase string
---@return Tensor whole
function window.read(share, dtype, phase)
  local self, want = open(), { share = share, dtype = dtype }
  local current, block = self.current, assert(share.block)
  local stays = current
    and current.phase == phase
    and (current.block == block or not block.has_matrix)
  if not stays then enter(self, block, phase) end
  if not self.held[key_of(want)] then table.insert(self.current.wants, want) end
  gather({ want }, self.held)
  local entry = self.held[key_of(want)]
  entry.is_used = true
  return entry.whole
end

---Frees all that is gathered.
function window.close()
  local self = tracing.current and traced[tracing.current] or not tracing.current and eager
  if not self then return end
  leave(self)
  drop(self.early)
  self.ahead = nil
end

return window
