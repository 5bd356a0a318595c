-- A job's output folder: the model at its top, and what the job needs to go on under training/.
local check = require "neap.base.check"
local checkpoint = require "neap.io.checkpoint"
local disk = require "neap.io.disk"
local file = require "neap.io.file"
local ranks = require "neap.distributed.job"
local system = require "neap.base.system"

---@class neap.Workspace
---@field model string the folder, ending in a slash
---@field checkpoint string
---@field logs string
---@field corpus string
---@field saved table<string, any> the plain values of the checkpoint, such as `settings` and `steps`

---Makes the folder, or opens it for resuming. One that holds somebody else's model is refused.
---@param out string
---@param source string|table of the data
---@return neap.Workspace
local function open(out, source)
  if out == "" then check.fail("train", "the output folder's name is empty") end
  local top = out:gsub("/*$", "/", 1)
  local own = top .. "training/"
  local path = own .. "checkpoint.safetensors"
  if file.exists((top:gsub("/$", ""))) and not file.exists(top) then
    check.fail("train", "%s is a file, not a folder", out)
  end
  if type(source) == "string" and file.exists(source .. "/") and disk.is_seen_from(out, source) then
    check.fail("train", "%s is inside the data, %s; give a folder outside it", out, source)
  end
  for _, name in ipairs {
    "config.json",
    "adapter_config.json",
    "model.safetensors",
    "tokenizer.json",
  } do
    if file.exists(top .. name) and not file.exists(path) then
      check.fail("train", "%s already holds a model, and no checkpoint to go on from", out)
    end
  end
  local problem = system.make_folder(own)
  if problem then check.fail("train", "cannot write %s: %s", out, problem) end
  return {
    model = top,
    checkpoint = path,
    logs = own .. "logs",
    corpus = own .. "corpus",
    saved = {},
  }
end

---Calls `job` with the folder, which no other run can have until that returns.
---@param out string
---@param source string|table of the data
---@param job fun(places: neap.Workspace): ...
---@return any ...
return function(out, source, job)
  local places, lock, is_taken = open(out, source), nil, nil
  -- Joining waits for every rank, so it comes before any lock for which another might wait.
  if ranks.join().rank == 1 then
    lock, is_taken = disk.lock(places.model .. "training", true)
  end
  if ranks.size > 1 then is_taken = ranks.most({ is_taken and 1 or 0 })[1] == 1 end
  if is_taken then check.fail("train", "another run is writing to %s", out) end
  local function finish(...)
    if lock then lock:close() end
    return check.conclude(...)
  end
  return finish(pcall(function()
    checkpoint.probe(places.model .. "config.json")
    places.saved = checkpoint.peek(places.checkpoint)
    return job(places)
  end))
end
