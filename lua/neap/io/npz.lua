-- NumPy's .npz: a ZIP archive of .npy files.
local json = require "neap.io.json"
local npy = require "neap.io.npy"
local utf8 = require "neap.base.utf8"
local zip = require "neap.io.zip"

local npz = {}

---@param reader neap.Reader
---@param loading neap.Loading
---@return table<string, Tensor>
function npz.read(reader, loading)
  local tensors = {}
  for _, member in ipairs(zip.list(reader)) do
    if member.name:find "/data%.pkl$" then
      reader.part = nil
      reader:fail "it is a PyTorch pickle, which neap never runs; convert it to safetensors"
    end
    local name = member.name:gsub("%.npy$", "")
    -- Archivers list folders, and macOS adds one of its own.
    local is_array = not (member.name:find "/$" or name:find "^__MACOSX/")
    if is_array and loading.wants(name) then
      reader.part = "member " .. member.name:sub(1, 200)
      if tensors[name] then reader:fail "the archive holds it twice" end
      tensors[name] = loading.place(zip.read, reader, member, npy.read)
    end
  end
  return tensors
end

---@param writer neap.Writer
---@param tensors table<string, Tensor>
---@param options { compress: boolean? }
function npz.write(writer, tensors, options)
  local members = {}
  for i, name in ipairs(json.keys(tensors)) do
    writer.part = "tensor " .. name:sub(1, 200)
    if utf8.find_flaw(name) then writer:fail "its name is not UTF-8" end
    local function write() return npy.write(writer, tensors[name]) end
    members[i] = zip.add(writer, name .. ".npy", options.compress, write)
  end
  writer.part = nil
  zip.finish(writer, members)
end

return npz
