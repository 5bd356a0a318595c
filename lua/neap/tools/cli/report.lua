-- Shows a job's events on the terminal.
local distributed = require "neap.distributed"
local flags = require "neap.tools.cli.flags"
local progress = require "neap.tools.progress"

local report = {}

-- The metrics that come first, and how each is shown. Others go by their names.
local FORMS = {
  { "loss", "loss %.4f" },
  { "bits_per_byte", "%.3f bits/byte" },
  { "tokens_per_second", "%.0f tokens/s" },
  { "share_of_peak", "%.0f%% of peak", 100 },
}
local ONLY_LOGGED = { lr = true, gradient_norm = true }

---@param metrics neap.Metrics
---@return string
local function describe(metrics)
  local words, others, is_known = {}, {}, {}
  for _, form in ipairs(FORMS) do
    local value = metrics[form[1]]
    words[#words + 1], is_known[form[1]] = value and form[2]:format(value * (form[3] or 1)), true
  end
  for name, value in pairs(metrics) do
    if not (is_known[name] or ONLY_LOGGED[name]) then
      others[#others + 1] = ("%s %.4g"):format(name:gsub("_", " "), value)
    end
  end
  table.sort(others)
  words[#words + 1] = others[1] and table.concat(others, "  ")
  return table.concat(words, "  ")
end

---@return fun(event: neap.Event)
function report.observer()
  local bar, shown = nil, 0
  local function say(line) return bar and bar:print(line) or not bar and flags.write(line .. "\n") end
  return function(event)
    if event.kind == "note" and distributed.rank() == 1 then
      say(event.text)
    elseif event.kind == "prepare" then
      local percent = math.floor(100 * event.step / math.max(event.steps, 1))
      bar = bar or percent < 100 and progress(100, { done = percent }) or nil
      local text = ("encoding %.1f MB"):format(event.steps / 1e6)
      if bar and percent > shown then bar:update(percent, function() return text end) end
      bar, shown = percent < 100 and bar or nil, percent
    elseif event.kind == "start" then
      if event.text then say(event.text) end
      if event.path then say(("resuming %s after step %d"):format(event.path, event.step)) end
      bar = progress(event.steps, { done = event.step })
    elseif event.kind == "step" then
      assert(bar):update(
        event.step,
        function() return describe(event.metrics), event.metrics.loss end
      )
    elseif event.kind == "validation" then
      say(("step %d: validation %s"):format(event.step, describe(event.metrics)))
    end
  end
end

---Ends the program as a shell expects, if a signal stopped the job.
---@param outcome neap.Outcome
---@param is_saved boolean
function report.exit_if_stopped(outcome, is_saved)
  if not outcome.signal then return end
  local next = is_saved and "the same command goes on from there"
    or "with no --out, nothing is saved"
  distributed.print(("\nstopped after step %d; %s"):format(outcome.step, next))
  distributed.barrier() -- a launcher kills every rank when one has failed
  os.exit(128 + outcome.signal)
end

---@param text string
---@return string without the control characters, which a terminal would obey
function report.printable(text)
  return (text:gsub("[%z\1-\8\11-\31\127]", ""):gsub("\194[\128-\159]", ""))
end

return report
