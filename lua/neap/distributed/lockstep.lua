-- Work on the host that the ranks do together once they train as one. Until then, and outside a
-- job, each process works alone.
local check = require "neap.base.check"
local core = require "neap.core"

local lockstep = {
  serve = nil, ---@type fun(request: integer)? does a waiting rank's part of what the first asks
}

local MOST_MESSAGE = 1024 -- bytes

---@type Job?
local job

---@param joined Job
function lockstep.begin(joined) job = joined end

---@return boolean
function lockstep.is_begun() return job ~= nil and not job.is_alone end

---Raises on every rank unless all give the same text.
---@param text string
function lockstep.agree(text)
  if job and not job.is_alone then job.agree(text) end
end

---Raises on every rank if any has failed, with the message of the last that has.
---@param ranks Job
---@param ok boolean
---@param problem any
local function conclude(ranks, ok, problem)
  local teller = ranks.most({ ok and 0 or ranks.rank })[1]
  if teller == 0 then return end
  local padded = (teller == ranks.rank and tostring(problem) or "") .. ("\0"):rep(MOST_MESSAGE)
  local message = string.char(unpack(ranks.most { padded:byte(1, MOST_MESSAGE) })):match "%Z*"
  error(not ok and problem or message, 0)
end

---Calls `fn` on every rank. If it raises on one, every rank does.
---@param what string
---@param fn function that calls no collective
function lockstep.on_each(what, fn)
  if not job or job.is_alone then return fn() end
  core.synchronize()
  job.agree(what)
  conclude(job, pcall(fn))
end

---Calls `fn` on the first rank, for them all. If it raises, every rank does. Meanwhile the others
---send it whichever sharded weights it reads.
---@param what string
---@param fn function
function lockstep.on_first(what, fn)
  if not job or job.is_alone then return fn() end
  core.synchronize() -- a fault on any rank's GPU must show first
  job.agree(what)
  local ok, problem = true, nil
  if job.rank == 1 then
    job.is_alone = true
    ok, problem = pcall(fn)
    job.is_alone = nil
  end
  repeat
    local request = job.most({ 0 })[1]
    if request > 0 then core.keep(core.mark(), lockstep.serve(request)) end
  until request == 0
  conclude(job, ok, problem)
end

---@param ... any
---@return any ...
local function go_on_alone(...)
  assert(job).is_alone = true
  return check.conclude(...)
end

---Under `on_first`, gives `fn(...)` while the other ranks serve a request.
---@param request integer above 0
---@param fn function
---@param ... any
---@return any ...
function lockstep.ask(request, fn, ...)
  assert(job).most { request }
  job.is_alone = nil
  return go_on_alone(pcall(fn, ...))
end

return lockstep
