-- Work on the host that the ranks do together once they train as one. Until then, and outside a
-- job, each process works alone.
local core = require "neap.core"

local lockstep = {}

local MOST_MESSAGE = 1024 -- bytes

---@type Job?
local job

---@param joined Job
function lockstep.begin(joined) job = joined end

---Raises on every rank unless all give the same text.
---@param text string
function lockstep.agree(text)
  if job then job.agree(text) end
end

---Calls `fn` on the first rank, for them all. If it raises, every rank does.
---@param what string
---@param fn function
function lockstep.on_first(what, fn)
  if not job then return fn() end
  core.synchronize() -- a fault on any rank's GPU must show first
  job.agree(what)
  local ok, problem = true, nil
  if job.rank == 1 then
    ok, problem = pcall(fn)
  end
  local padded = (ok and "" or tostring(problem)) .. ("\0"):rep(MOST_MESSAGE)
  local message = string.char(unpack(job.most { padded:byte(1, MOST_MESSAGE) })):match "%Z*"
  if message ~= "" then error(problem or message, 0) end
end

return lockstep
