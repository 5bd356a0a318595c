-- The sharded tensors of a checkpoint, which lie in a folder beside it, in a file for each rank.
-- Each save has new names there, and counts only once the checkpoint's own file lists them.
local Layout = require "neap.distributed.layout"
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local disk = require "neap.io.disk"
local file = require "neap.io.file"
local formats = require "neap.io.formats"
local job = require "neap.distributed.job"
local json = require "neap.io.json"
local lockstep = require "neap.distributed.lockstep"
local neap = require "neap.ops"
local safetensors = require "neap.io.safetensors"
local system = require "neap.base.system"

local shards = {}

local MOST_DIMS = 8

---@class neap.ShardIndex
---@field save integer counts the saves to this path
---@field checksums string[] of each rank's file
---@field tensors table<string, neap.ShardEntry>

---@class neap.ShardEntry
---@field shape integer[]
---@field ranks integer the first so many have a part
---@field slices integer of which rank r has a run of number (r - 1) % slices + 1
---@field cut neap.Cut?

---@param path string of the checkpoint
---@param save integer
---@param rank integer
---@return string
local function file_of(path, save, rank)
  return ("%s.shards/save-%d-rank-%d.safetensors"):format(path, save, rank)
end

---@param path string
---@return string? checksum that its header has
local function checksum_of(path)
  local _, metadata = formats.load(path, { device = "cpu", names = {}, is_checkpoint = true })
  return metadata and metadata[safetensors.CHECKSUM]
end

---Takes the sharded ones out of `tensors`, and gathers any other that is absent.
---@param tensors table<string, Tensor>
---@return table<string, neap.ShardEntry> entries
---@return table<string, Tensor> parts that this rank writes
---@return integer ranks that write any
local function take_sharded(tensors)
  local entries, parts, ranks = {}, {}, 0
  for _, name in ipairs(json.keys(tensors)) do
    local x = tensors[name]
    local share = absent.source(x)
    local layout = share
      and getmetatable(share.layout) == Layout
      and share:is_all(x)
      and share.layout
    tensors[name] = not layout and absent.present(x:detach()) or nil
    if layout then
      local slices = layout.cut and layout.across.size or 1
      local count = slices * layout.group.size
      entries[name] =
        { shape = json.list(x.shape), ranks = count, slices = slices, cut = layout.cut }
      parts[name], ranks = job.rank <= count and share.part or nil, math.max(ranks, count)
    end
  end
  return entries, parts, ranks
end

---Has every rank write its parts, and takes those out of `tensors`.
---@param path string
---@param tensors table<string, Tensor>
---@return neap.ShardIndex? index nil if none is sharded
function shards.write(path, tensors)
  local entries, parts, ranks = take_sharded(tensors)
  if ranks == 0 then return nil end
  job.agree("checkpoint.save of the shards of\n" .. table.concat(json.keys(entries), "\n"))
  local last, sums = 0, {}
  for _, name in ipairs(disk.list(path .. ".shards")) do
    last = math.max(last, tonumber(name:match "^save%-(%d+)%-rank") or 0)
  end
  local save = job.most({ last })[1] + 1
  for rank = 1, ranks do
    sums[rank] = 0
  end
  lockstep.on_each("checkpoint.save", function()
    if job.rank > ranks then return end
    local own, problem = file_of(path, save, job.rank), system.make_folder(path .. ".shards/")
    if problem then check.fail("checkpoint", "cannot write %s: %s", own, problem) end
    local metadata = { [safetensors.CHECKSUM] = "" }
    file.write("checkpoint", own, safetensors.write, parts, { metadata = metadata })
    sums[job.rank] = tonumber(assert(checksum_of(own)), 16)
  end)
  for rank, sum in ipairs(job.most(sums)) do
    sums[rank] = ("%08x"):format(sum)
  end
  return { save = save, checksums = sums, tensors = entries }
end

---Raises unless this rank can see every rank's file.
---@param path string
---@param index neap.ShardIndex
function shards.confirm(path, index)
  for rank, sum in ipairs(index.checksums) do
    local own = file_of(path, index.save, rank)
    if not file.exists(own) then
      local cure = "a sharded checkpoint needs its whole folder, where every rank can see it"
      check.fail("checkpoint", "%s: it lacks %s; %s", path, own, cure)
    elseif checksum_of(own) ~= sum then
      check.fail("checkpoint", "%s: %s is from another save", path, own)
    end
  end
end

---Removes the files of other saves, finished or not.
---@param path string
---@param index neap.ShardIndex? of the one to keep
function shards.tidy(path, index)
  for _, name in ipairs(disk.list(path .. ".shards")) do
    local save = tonumber(name:match "save%-(%d+)%-rank%-%d+%.safetensors")
    if save and save ~= (index or {}).save then os.remove(path .. ".shards/" .. name) end
  end
  if not index then os.remove(path .. ".shards") end
end

---@param value any
---@param least integer
---@return boolean
local function is_count(value, least)
  return type(value) == "number" and value % 1 == 0 and value >= least and value < 2 ^ 48
end

---@param entry any
---@param files integer
---@return integer? elements in each rank's part, if the entry makes sense
local function part_size(entry, files)
  if not (json.is_object(entry) and json.is_list(entry.shape) and #entry.shape <= MOST_DIMS) then
    return
  end
  local cut, slices, total = entry.cut, entry.slices, 0
  if not (is_count(entry.ranks, 1) and is_count(slices, 1)) then return end
  if entry.ranks > files or entry.ranks % slices ~= 0 or (slices > 1) ~= (cut ~= nil) then
    return
  end
  for _, size in ipairs(entry.shape) do
    if not is_count(size, 0) then return end
  end
  if cut ~= nil and not (json.is_object(cut) and json.is_list(cut.pieces) and cut.pieces[1]) then
    return
  end
  for _, size in ipairs(cut and cut.pieces or {}) do
    if not is_count(size, 0) or size % slices ~= 0 then return end
    total = total + size
  end
  if cut and entry.shape[cut.dim or 0] ~= total then return end
  return math.ceil(select(2, Layout.slice_shape(entry.shape, cut, slices)) * slices / entry.ranks)
end

---@param entry neap.ShardEntry
---@param parts Tensor[] of every rank
---@return Tensor whole
local function assemble(entry, parts)
  local shape, count = Layout.slice_shape(entry.shape, entry.cut, entry.slices)
  local slices = {}
  for slice = 1, entry.slices do
    local runs = {}
    for rank = slice, entry.ranks, entry.slices do
      runs[#runs + 1] = parts[rank]
    end
    slices[slice] = neap.cat(runs):narrow(1, 1, count):view(shape)
  end
  return entry.cut and Layout.unslice(slices, entry.cut):contiguous() or slices[1]
end

---Checks the checksums of this rank's turns among the files, or in a lone process of all.
---@param path string
---@param index neap.ShardIndex
---@param is_shared boolean
local function verify(path, index, is_shared)
  for rank = is_shared and job.rank or 1, #index.checksums, is_shared and job.size or 1 do
    local options = { device = "cpu", is_checkpoint = true, only_checks = true }
    formats.load(file_of(path, index.save, rank), options)
  end
end

---Adds the sharded tensors as absent ones, each of which is put together whenever it is read.
---@param path string
---@param index any
---@param tensors table<string, Tensor>
---@param is_shared boolean every rank reads it now, and raises if one does
---@return boolean is_sound whether the index is
function shards.read(path, index, tensors, is_shared)
  if not (json.is_object(index) and is_count(index.save, 1)) then return false end
  if not (json.is_list(index.checksums) and json.is_object(index.tensors)) then return false end
  shards.confirm(path, index)
  verify(path, index, is_shared)
  local files = {}
  for rank in ipairs(index.checksums) do
    files[rank] = formats.load(file_of(path, index.save, rank), { device = "cpu", mapped = true })
  end
  for name, entry in pairs(index.tensors) do
    local size, parts = part_size(entry, #files), {}
    if not size then return false end
    for rank = 1, entry.ranks do
      local part = files[rank][name]
      if not part or part.ndim ~= 1 or #part ~= size or part.dtype ~= (parts[1] or part).dtype then
        return false
      end
      parts[rank] = core.pin(part)
    end
    local function read(_, dtype) return assemble(entry, parts):to(dtype) end
    tensors[name] =
      absent.new { shape = entry.shape, dtype = parts[1].dtype, device = "cpu", read = read }
  end
  return true
end

return shards
