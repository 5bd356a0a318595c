-- Connectionist temporal classification. A path goes through states, which are a target's labels
-- with a blank before, between and after them, and a frame at a time stays or moves on.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local shapes = require "neap.ops.shape"

local need, where = common.need, core.ops.where

---@class neap.ctc
local M = {}

local NEVER = -math.huge

---@param what string
---@param given Ids|integer
---@param frames Tensor [T, N, C]
---@param most integer
---@return Tensor [N]
local function read_lengths(what, given, frames, most)
  local lengths = common.ids(what, given, frames):flatten()
  need(
    #lengths == frames:size(2),
    "%s has %d entries for %d sequences",
    what,
    #lengths,
    frames:size(2)
  )
  for _, length in
    ipairs(check.is_tensor(given) and {} or type(given) == "table" and given or { given })
  do
    need(
      type(length) == "number" and length >= 0 and length <= most,
      "each of %s must be from 0 to %d",
      what,
      most
    )
  end
  return common.checked(lengths + 1, most + 1) - 1
end

---Targets that lie end to end, as a row each. The longest length is needed on the host.
---@param targets Tensor
---@param lengths Tensor
---@param given Ids|integer the lengths, as the user has them
---@return Tensor
local function as_rows(targets, lengths, given)
  local longest = 0
  for _, length in ipairs(type(given) == "table" and given or lengths:totable()) do
    longest = math.max(longest, length --[[@as integer]])
  end
  local at, starts = common.positions(longest, targets), (lengths:cumsum(1) - lengths):unsqueeze(2)
  return targets[where(at:le(lengths:unsqueeze(2)), starts + at, 1)]
end

---The log-probability of all the paths that spell each target.
---@param frames Tensor [T, N, C]
---@param labels Tensor [N, S]
---@param durations Tensor [N]
---@param lengths Tensor [N]
---@param blank integer
---@return Tensor [N]
local function likelihoods(frames, labels, durations, lengths, blank)
  local time, batch, count = #frames, #labels, 2 * labels:size(2) + 1
  labels = where(common.positions(labels:size(2), labels):le(lengths:unsqueeze(2)), labels, blank)
  local states =
    labels:unsqueeze(3):pad(3, 1, 0, { value = blank }):flatten(2):pad(2, 0, 1, { value = blank })
  local function shifted(x, by, value) return x:pad(2, by, 0, { value = value }):narrow(2, 1, count) end
  local may_skip = states:ne(shifted(states, 2, blank))
  local is_live = common.positions(time, labels):view(time, 1, 1):le(durations:unsqueeze(2))
  local emissions = where(is_live, frames:gather(3, states:expand(time, batch, count)), 0)
  local sums = common.full(0, frames, { batch, 1 }):pad(2, 0, count - 1, { value = NEVER })
  for t, emitted in ipairs(emissions:unbind(1)) do
    local mark = core.mark()
    local ways = shapes.stack {
      sums,
      shifted(sums, 1, NEVER),
      where(may_skip, shifted(sums, 2, NEVER), NEVER),
    }
    sums = core.keep(mark, where(is_live[t], ways:logsumexp(1) + emitted, sums))
  end
  local last = (2 * lengths + 1):unsqueeze(2)
  return shapes
    .cat({ sums:gather(2, last), shifted(sums, 1, NEVER):gather(2, last) }, 2)
    :logsumexp(2)
end

---@class CtcOptions
---@field blank integer?
---@field reduction LossReduction? a mean first divides each loss by its target's length
---@field zero_infinity boolean? a target that no path spells costs nothing

---The loss of spelling `targets` with log-probabilities [T, N, C], or [T, C] for one sequence.
---@type fun(log_probs: Tensor, targets: Ids, input_lengths: Ids|integer, target_lengths: Ids|integer, options: CtcOptions?): Tensor
M.ctc_loss = define(
  "ctc_loss",
  "log_probs targets:ids input_lengths:several target_lengths:several",
  { blank = { "whole", 1 }, reduction = "mean", zero_infinity = false },
  function(log_probs, targets, input_lengths, target_lengths, options)
    common.need_float("log_probs", log_probs)
    common.need_choice("reduction", options.reduction, "mean, sum, none")
    need(
      log_probs.ndim == 2 or log_probs.ndim == 3,
      "log_probs has shape %s; it must be [T, N, C] or [T, C]",
      log_probs
    )
    local frames = common.wide(log_probs.ndim == 2 and log_probs:unsqueeze(2) or log_probs)
    local blank = check.position("ctc_loss", "position", options.blank, frames:size(3))
    targets = common.ids("targets", targets, frames)
    if log_probs.ndim == 2 then targets = targets:atleast_2d() end
    need(
      targets.ndim == 1 or targets.ndim == 2 and #targets == frames:size(2),
      "targets has shape %s; it must be [%d, S], or a vector",
      targets,
      frames:size(2)
    )
    local durations = read_lengths("input_lengths", input_lengths, frames, #frames)
    local lengths = read_lengths("target_lengths", target_lengths, frames, targets:size(-1))
    if targets.ndim == 1 then targets = as_rows(targets, lengths, target_lengths) end
    local values = -likelihoods(frames, targets, durations, lengths, blank)
    if options.zero_infinity then values = where(values:eq(math.huge), 0, values) end
    if options.reduction == "none" then return log_probs.ndim == 2 and values[1] or values end
    return options.reduction == "sum" and values:sum() or (values / lengths:clamp(1)):mean()
  end
)

return M
