-- A folder of pictures, with a subfolder for each class, as a data set. See src/io/image_batch.h.
local arguments = require "neap.image.arguments"
local augment = require "neap.image.augment"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local disk = require "neap.io.disk"
local files = require "neap.image.files"
local iterator = require "neap.data.iterator"
local neap = require "neap.ops"
local shuffle = require "neap.data.shuffle"

local MOST_THREADS = 256
local CROPS = { center = true, random = true, none = true }

---Pictures of these kinds are refused, since to skip them would change the data set unseen.
local UNSUPPORTED = {}
for ending in ("avif bmp gif heic pgm ppm tif tiff webp"):gmatch "%a+" do
  UNSUPPORTED[ending] = true
end

---Hidden names, and the folders that archivers and file servers leave.
---@param name string
---@return boolean
local function is_stray(name)
  return name:find "^%." ~= nil or name == "__MACOSX" or name == "@eaDir"
end

---@param path string
---@return string[] names in the order of their bytes
local function names_in(path)
  local stream, cause = io.open(path .. "/.")
  if not stream then
    return check.fail("folder", "%s: %s", path, tostring(cause):match "^.*: (.*)$")
  end
  stream:close()
  local names = {}
  for _, name in ipairs(disk.list(path)) do
    names[#names + 1] = not is_stray(name) and name or nil
  end
  table.sort(names)
  return names
end

---@param path string
---@return boolean
local function is_folder(path) return (disk.status(path) or {}).kind == "folder" end

---Adds the pictures of a folder, and then those of the folders in it.
---@param path string
---@param paths string[]
---@param is_above table<string, boolean> the folders on the way here, to which a link may lead back
local function gather(path, paths, is_above)
  local real, folders = disk.resolve(path) or path, {}
  if is_above[real] then return end
  is_above[real] = true
  for _, name in ipairs(names_in(path)) do
    local inner = path .. "/" .. name
    if is_folder(inner) then
      folders[#folders + 1] = inner
    elseif files.format_of(name) then
      paths[#paths + 1] = inner
    elseif UNSUPPORTED[name:lower():match "%.(%a+)$"] then
      check.fail("folder", "%s: only JPEG and PNG are supported; convert it, or move it", inner)
    end
  end
  for _, inner in ipairs(folders) do
    gather(inner, paths, is_above)
  end
  is_above[real] = nil
end

---@class neap.ImageFolder
---@field classes string[]
---@field paths string[]
---@field labels integer[]
local Folder = {}
Folder.__index = Folder

---The last arguments of `core.start_images`.
---@param size integer|integer[]
---@param options table<string, any>
---@return any[]
local function recipe_of(size, options)
  local height, width = arguments.size(size)
  local crop, least = options.crop, math.max(height, width)
  arguments.choice("crop", crop, CROPS)
  if options.resize and (crop ~= "center" or options.resize < least) then
    check.fail("batches", "resize is for crop 'center', and must be at least %d", least)
  elseif (options.scale or options.ratio) and crop ~= "random" then
    check.fail("batches", "scale and ratio are for crop 'random'")
  end
  return {
    math.min(options.threads or core.threads(), MOST_THREADS),
    arguments.channels(options.mode),
    height,
    width,
    arguments.filter(options.interpolation),
    crop,
    options.resize and arguments.size(options.resize) or least,
    options.flip,
    unpack(arguments.box_ranges(options.scale, options.ratio)),
  }
end

---A pass is a function of its seed. The threads are always at work on the batch that comes next.
---@param set neap.ImageFolder
---@param count integer
---@param size integer|integer[]
---@param options table<string, any>
---@return DataIterator
local function batches(set, count, size, options)
  local recipe, rows = recipe_of(size, options), #set.paths
  if #set.labels ~= rows then
    check.fail("batches", "the set has %d paths and %d labels; replace both", rows, #set.labels)
  end
  local is_random = options.shuffle or options.flip or options.crop == "random"
  local seed, done = is_random and augment.draw_seed() or 0, 0
  local pending, labels ---@type userdata?, integer[]
  local function start()
    local taken, paths = math.min(count, rows - done), {}
    if taken < (options.drop_last and count or 1) then return end
    labels = {}
    for i = 1, taken do
      local row = (options.shuffle and shuffle(done + i - 1, rows, seed, 0) or done + i - 1) + 1
      paths[i], labels[i] = set.paths[row], set.labels[row]
    end
    pending = core.start_images(paths, done, seed, unpack(recipe))
  end
  local function turn()
    if not pending then start() end
    if not pending then return end
    local x, cause, path = core.finish_images(pending)
    pending = nil
    if not x then check.fail("batches", "%s: %s", path, cause) end
    local y = neap.tensor(labels, { dtype = "int64" })
    done = done + #x
    start()
    return x, y
  end
  local function restore(state)
    local name = "load_state_dict"
    for _, key in ipairs { "rows", "seed", "done" } do
      check.argument(name, key, "count", check.argument(name, "the state", "table", state)[key])
    end
    if state.rows ~= rows then
      check.fail(name, "the state is of %d pictures, not %d", state.rows, rows)
    end
    if pending then core.stop_images(pending) end
    pending, seed, done = nil, state.seed, state.done
  end
  return iterator(turn, function() return { rows = rows, seed = seed, done = done } end, restore)
end

---@type fun(self: neap.ImageFolder, count: integer, size: integer|integer[], options: table<string, any>?): DataIterator
Folder.batches = define("batches", "self:table count:size size:wholes", {
  shuffle = true,
  drop_last = false,
  crop = "center",
  resize = { "size" },
  scale = { "numbers" },
  ratio = { "numbers" },
  flip = false,
  interpolation = "bilinear",
  mode = "rgb",
  threads = { "count" },
}, batches)

---@param path string
---@return neap.ImageFolder
local function folder(path)
  if path == "" or path:find "%z" then
    check.fail("folder", "the path is empty, or holds a zero byte")
  end
  local top, classes, paths, labels = path:gsub("(.)/+$", "%1"), {}, {}, {}
  for _, name in ipairs(names_in(top)) do
    local inner = top .. "/" .. name
    if is_folder(inner) then
      classes[#classes + 1] = name
      gather(inner, paths, { [disk.resolve(top) or top] = true })
      if #paths == #labels then check.fail("folder", "%s has no JPEG or PNG files", inner) end
      for row = #labels + 1, #paths do
        labels[row] = #classes
      end
    end
  end
  if #classes == 0 then check.fail("folder", "%s must have a subfolder for each class", path) end
  return setmetatable({ classes = classes, paths = paths, labels = labels }, Folder)
end

return { folder = folder }
