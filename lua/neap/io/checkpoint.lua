-- Checkpoints: safetensors files with an outline of their contents and the random state as metadata.
local absent = require "neap.base.absent"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local contents = require "neap.io.contents"
local core = require "neap.core"
local file = require "neap.io.file"
local formats = require "neap.io.formats"
local generator = require "neap.base.generator"
local json = require "neap.io.json"
local lockstep = require "neap.distributed.lockstep"
local module = require "neap.nn.module"
local safetensors = require "neap.io.safetensors"
local system = require "neap.base.system"

local checkpoint = {}

local VERSION, CHECKSUM_KEY = 2, safetensors.CHECKSUM -- version 1 has no checksum
local SHARDED_VERSION, SHARDS_KEY = 3, "neap.shards" -- only a checkpoint that has shards is of it
local VERSION_KEY, CONTENTS_KEY, GENERATOR_KEY =
  "neap.checkpoint", "neap.contents", "neap.generator"

---@return table
local function shards() return require "neap.io.checkpoint_shards" end

---@param path string
---@param values table<string, any>
function checkpoint.save(path, values)
  local outline, tensors = contents.split(values)
  local random, has_absent = generator.save(), false
  for _, x in pairs(tensors) do
    has_absent = has_absent or core.keeper(x) ~= nil
  end
  local index = has_absent and shards().write(path, tensors) or nil
  local metadata = {
    [VERSION_KEY] = tostring(index and SHARDED_VERSION or VERSION),
    [CHECKSUM_KEY] = "", -- filled in as it is written
    [CONTENTS_KEY] = json.encode(outline),
    [GENERATOR_KEY] = json.encode { seed = random.seed, draws = random.draws },
    [SHARDS_KEY] = index and json.encode(index),
  }
  local function write()
    if index then shards().confirm(path, index) end
    file.write("checkpoint", path, safetensors.write, tensors, { metadata = metadata })
    if file.exists(path .. ".shards/") then shards().tidy(path, index) end
  end
  lockstep.on_first("checkpoint.save", write)
end

---@param value any
---@return boolean
local function is_exact(value)
  return type(value) == "number" and value % 1 == 0 and math.abs(value) <= 2 ^ 53
end

---@param path string
---@param device string
---@param is_resumed boolean? on every rank, so that sharded tensors are left absent
---@return table<string, any> values
---@return table<string, any> outline
---@return { seed: integer, draws: integer } random
---@return string checksum
local function read(path, device, is_resumed)
  local function refuse(...) check.fail("checkpoint", "%s: %s", path, string.format(...)) end
  local _, header = formats.load(path, { device = device, names = {}, is_checkpoint = true })
  local version = header and header[VERSION_KEY]
  if not version then refuse "it is not a checkpoint; read it with neap.load" end
  if version ~= "1" and version ~= tostring(VERSION) and version ~= tostring(SHARDED_VERSION) then
    refuse(
      "it has format version %.20s, and this neap reads up to %d; upgrade neap",
      version,
      SHARDED_VERSION
    )
  end
  local is_mapped = is_resumed and next(absent.shares) ~= nil -- a rank may have no room for it all
  local tensors, metadata =
    formats.load(path, { device = device, is_checkpoint = true, only_checks = is_mapped })
  if is_mapped then
    tensors = formats.load(path, { device = device, is_checkpoint = true, mapped = true })
  end
  if version ~= "1" and not metadata[CHECKSUM_KEY] then
    refuse("it is damaged: it lacks the checksum of format version %s", version)
  end
  if version == tostring(SHARDED_VERSION) then
    local index = json.decode(metadata[SHARDS_KEY] or "")
    if not shards().read(path, index, tensors, is_resumed and lockstep.is_begun()) then
      refuse("its %s is damaged", SHARDS_KEY)
    end
    for name, x in pairs(is_resumed and {} or tensors) do
      tensors[name] = absent.present(x:to(device))
    end
  end
  local outline = json.decode(metadata[CONTENTS_KEY] or "")
  local random = json.decode(metadata[GENERATOR_KEY] or "")
  local values = json.is_object(outline) and contents.join({ table = outline }, tensors)
  if not values then refuse("its %s is damaged", CONTENTS_KEY) end
  if
    not (
      json.is_object(random)
      and is_exact(random.seed)
      and is_exact(random.draws)
      and random.draws >= 0
    )
  then
    refuse("its %s is damaged", GENERATOR_KEY)
  end
  return values, --[[@as table]]
    outline,
    random,
    metadata[CHECKSUM_KEY] or "none"
end

---@param path string
---@param device string
---@return table<string, any>
function checkpoint.load(path, device) return (read(path, device)) end

---The values that hold no tensors, read from the header alone and so not yet checked.
---@param path string
---@return table<string, any> values which are none if there is no such file
function checkpoint.peek(path)
  if not file.exists(path) then return {} end
  local _, header = formats.load(path, { device = "cpu", names = {}, is_checkpoint = true })
  local outline, values = json.decode(header and header[CONTENTS_KEY] or ""), {}
  for name, part in pairs(json.is_object(outline) and outline or {}) do
    values[name] = contents.join(part, {})
  end
  return values
end

---Raises now, and not after the training, if no checkpoint can be written at `path`.
---@param path string
function checkpoint.probe(path)
  lockstep.on_first("checkpoint.probe", function()
    local probe = ("%s.%d.probe"):format(path, system.process_id())
    local stream, cause = io.open(probe, "w")
    if not stream then
      return check.fail(
        "checkpoint",
        "cannot write %s: %s",
        path,
        tostring(cause):match "[^:]*$":sub(2)
      )
    end
    stream:close()
    os.remove(probe)
  end)
end

---The options that a model's `config` has, and lacked when version 1 was written.
local LATER_OPTIONS = { causal = true, generation = true, tied = true }

---@param saved any
---@param given any
---@param name string
---@param optional table<string, boolean> keys that `saved` may lack
---@return string? difference
local function compare_settings(saved, given, name, optional)
  if check.is_tensor(given) then
    check.fail("checkpoint", "%s is a tensor; take it from the result instead", name)
  end
  if type(saved) ~= "table" or type(given) ~= "table" then
    if saved == given then return nil end
    return ("it has %s = %s, not %s"):format(name, check.describe(saved), check.describe(given))
  end
  for _, keys in ipairs { given, saved } do
    for key in pairs(keys) do
      local difference = not (optional[key] and saved[key] == nil)
        and compare_settings(saved[key], given[key], name .. "." .. tostring(key), optional)
      if difference then return difference end
    end
  end
end

---@param saved table<string, any>
---@param own table<string, Tensor> a module's state
---@param name string
---@return string? difference
local function compare_module(saved, own, name)
  for key in pairs(saved) do
    if not own[key] then return ("it has %s.%s, which the module lacks"):format(name, key) end
  end
  local first_at = {}
  for _, key in ipairs(json.keys(own)) do
    if not check.is_tensor(saved[key]) then return ("it lacks %s.%s"):format(name, key) end
    local had, has = check.shape_text(saved[key].shape), check.shape_text(own[key].shape)
    if had ~= has then return ("its %s.%s has shape %s, not %s"):format(name, key, had, has) end
    local place = contents.placement(own[key])
    local first = first_at[place] or key
    if saved[first] ~= saved[key] then
      return ("%s ties %s to %s, and the saved one did not"):format(name, key, first)
    end
    first_at[place] = first
  end
end

---@param values table<string, any>
---@param outline table<string, any>
---@param given table<string, any>
---@param optional table<string, boolean> see `compare_settings`
---@return string? difference
local function compare(values, outline, given, optional)
  local function is_state(name)
    return type(outline[name]) == "table" and outline[name].state and type(values[name]) == "table"
  end
  for _, name in ipairs(json.keys(given)) do
    local difference = not contents.has_state(given[name])
      and compare_settings(values[name], given[name], name, optional)
    if difference then return difference end
  end
  for name, object in pairs(given) do
    if contents.has_state(object) and not is_state(name) then
      return "it has no state for " .. name
    end
    local difference = module.is_module(object)
      and compare_module(values[name], object:state_dict(), name)
    if difference then return difference end
  end
  for name in pairs(values) do
    if is_state(name) and not contents.has_state(given[name]) then
      return ("it has the state of %s, which was not given"):format(name)
    end
  end
end

---A copy that shares no memory with its object.
---@param state any
---@return any
local function snapshot(state)
  local outline, tensors = contents.split { state = state }
  for _, name in ipairs(json.keys(tensors)) do -- in one order, as each may be gathered
    local x = tensors[name]
    local is_copy = core.keeper(x) and not absent.source(x).number -- as a sharded optimizer gives
    tensors[name] = is_copy and x
      or capabilities(x.device).has_host_memory and x:detach():clone()
      or x:detach():to "cpu"
  end
  return contents.join(outline.state, tensors)
end

---Modules are known to fit. Any other object may refuse, so those go first and can be undone.
---@param path string
---@param values table<string, any>
---@param given table<string, any>
local function restore(path, values, given)
  local before = {}
  for _, name in ipairs(json.keys(given)) do
    local object = given[name]
    if contents.has_state(object) and not module.is_module(object) then
      local old = snapshot(object:state_dict())
      local ok, problem = pcall(object.load_state_dict, object, values[name])
      if not ok then
        for i = #before, 1, -1 do
          before[i].object:load_state_dict(before[i].state)
        end
        problem = tostring(problem):gsub("^[^\n]-checkpoint%.resume: ", "")
        check.fail("checkpoint", "%s: %s does not fit: %s", path, name, problem)
      end
      before[#before + 1] = { object = object, state = old }
    end
  end
  for name, object in pairs(given) do
    if module.is_module(object) then object:load_state_dict(values[name]) end
  end
end

---Raises on every rank unless all have read the same checkpoint, as each may have its own copy.
---@param path string
---@return table<string, any> values
---@return table<string, any> outline
---@return { seed: integer, draws: integer } random
---@return boolean is_first_version
local function read_together(path)
  local values, outline, random, checksum
  lockstep.on_each("checkpoint.resume", function()
    values, outline, random, checksum = read(path, "cpu", true)
  end)
  local summary = "a checkpoint after %d draws, with the checksum %s and %s"
  lockstep.agree(summary:format(random.draws, checksum, json.encode(outline)))
  return values, outline, random, checksum == "none"
end

---@param path string
---@param given table<string, any>
---@return table<string, any>?
function checkpoint.resume(path, given)
  local exists = file.exists(path)
  lockstep.agree((exists and "a" or "no") .. " checkpoint to resume")
  if not exists then return nil end
  local values, outline, random, is_first_version = read_together(path)
  local difference = compare(values, outline, given, is_first_version and LATER_OPTIONS or {})
  if difference then check.fail("checkpoint", "%s is from another run: %s", path, difference) end
  restore(path, values, given)
  generator.restore { seed = random.seed, draws = random.draws, keys = {} }
  for name, object in pairs(given) do
    if contents.has_state(object) then values[name] = nil end
  end
  return values
end

return checkpoint
