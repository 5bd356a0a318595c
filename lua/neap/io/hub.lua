-- Finds a model's files in a folder, or on the Hugging Face hub. Downloads are kept as Python's
-- huggingface_hub keeps them, so the two share one cache.
local check = require "neap.base.check"
local file = require "neap.io.file"
local json = require "neap.io.json"

local hub = { ADAPTER = "adapter_config.json" }

---Whether this is safe as part of both a URL and a path.
---@param name string
---@return boolean
local function is_plain(name)
  return #name <= 200 and not name:find "[^%w._/-]" and not ("/" .. name .. "/"):find "/[./]"
end

---@param path string
---@return boolean
function hub.is_folder(path)
  local stream = path ~= "" and not path:find "%z" and io.open(path .. "/.")
  return stream and stream:close() or false
end

---Gives a function from the name of a file to its path, which downloads the file if need be. For
---a file that cannot be had it gives nil, and why if the hub could not say that there is none. With
---`is_required` it raises.
---@param source string a folder, or a name on the hub
---@param revision string? a branch, tag or commit on the hub
---@param required string a file that it must have
---@param alternative string? one that may stand in for that
---@return (fun(name: string, is_required: boolean?): string?, string?) find
---@return fun() settle to call once all has loaded: it makes this the version to use with no hub
function hub.open(source, revision, required, alternative)
  local look ---@type fun(name: string): string?, string?
  local settle = function() end
  if hub.is_folder(source) then
    if revision then check.fail("load", "%s is a folder, which has no revision", source) end
    local folder = source:gsub("/*$", "/", 1)
    require("neap.io.folder").recover("load", folder)
    look = function(name) return file.exists(folder .. name) and folder .. name or nil end
  elseif file.exists(source) then
    check.fail("load", "%s is a file; give the folder that holds %s", source, required)
  elseif not is_plain(source) or source:find "/.*/" then
    check.fail("load", "%s is not a folder, nor a name like owner/model", source:sub(1, 500))
  elseif revision and not is_plain(revision) then
    check.fail("load", "the revision %s is no branch, tag or commit", check.describe(revision))
  else
    local remote = require "neap.io.remote.repository"(source, revision or "main", required)
    function look(name)
      if not is_plain(name) or name:find "/.*/" then
        check.fail("load", "%s: %s is not a plain file name", source, check.describe(name))
      end
      return remote:find(name)
    end
    function settle() remote:settle() end
  end
  local function find(name, is_required)
    local path, doubt = look(name)
    if path then return path end
    if not is_required then return nil, doubt end
    if not doubt then check.fail("load", "%s has no %s", source, name) end
    check.fail("load", "%s of %s is not in the cache, and %s", name, source, doubt)
  end
  if not (alternative and (find(required) or find(alternative))) then find(required, true) end
  return find, settle
end

---@param path string
---@return boolean
function hub.ends_in_gguf(path)
  return path:lower():find "%.gguf$" ~= nil and not hub.is_folder(path)
end

---Some programs keep GGUF files under names with no ending.
---@param source string
---@return boolean
function hub.is_gguf(source)
  if hub.ends_in_gguf(source) then return true end
  local function start(reader) return reader:string(math.min(reader.size, 4)) end
  local ok, signature = pcall(file.read, "load", source, start)
  return ok and signature == "GGUF"
end

---@param source string a path, or owner/model/file.gguf on the hub
---@param revision string?
---@return string path
---@return fun() settle
function hub.open_gguf(source, revision)
  local repository, name = source:match "^(%w[^/]*/[^/]+)/([^/]+)$"
  if repository and not file.exists(source) then
    local find, settle = hub.open(repository, revision, name)
    return assert(find(name)), settle
  end
  if revision then check.fail("load", "%s is a file, which has no revision", source) end
  return source, function() end
end

---The same as `open`, but an adapter that lacks the required file stands for its base model. Where
---the model is a GGUF file, its path comes in place of `find`.
---@param source string
---@param revision string?
---@param required string
---@return string|fun(name: string, is_required: boolean?): string? find
---@return fun() settle
---@return (fun(name: string, is_required: boolean?): string?)? find_in_adapter if it was one
function hub.open_model(source, revision, required)
  if hub.is_gguf(source) then return hub.open_gguf(source, revision) end
  local find, settle = hub.open(source, revision, required, hub.ADAPTER)
  if find(required) then return find, settle end
  local path = assert(find(hub.ADAPTER))
  local config = json.read("load", path)
  local base = json.is_object(config) and config.base_model_name_or_path
  if type(base) ~= "string" or base == "" then
    return check.fail("load", "%s names no base model; load that, and then call lora.load", path)
  end
  local at = type(config.revision) == "string" and not hub.is_folder(base) and config.revision
  local ok, find_in_base, settle_base =
    pcall(hub.is_gguf(base) and hub.open_gguf or hub.open, base, at or nil, required)
  if not ok then
    local cause = check.cause(find_in_base)
    check.fail("load", "the base model of %s: %s", source, cause)
  end
  return find_in_base, function()
    settle_base()
    settle()
  end, find
end

return hub
