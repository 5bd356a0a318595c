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
  zip.each(reader, function(member, read)
    if member:find "/data%.pkl$" then
      reader:fail "it is a PyTorch pickle, which neap never runs; convert it to safetensors"
    end
    local name = member:gsub("%.npy$", "")
    -- Archivers list folders, and macOS adds one of its own.
    local is_array = not (member:find "/$" or name:find "^__MACOSX/")
    if is_array and loading.wants(name) then
      reader.part = "member " .. member:sub(1, 200)
      if tensors[name] then reader:fail "the archive holds it twice" end
      tensors[name] = loading.place(read, npy.read)
      reader.part = nil
    end
  end)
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
    if #name > 65531 then writer:fail "its name is over the limit of 65531 bytes" end
    local header, size = npy.header(writer, tensors[name])
    members[i] = { name = name .. ".npy", header = header, tensor = tensors[name], size = size }
  end
  writer.part = nil
  zip.write(writer, members, options.compress)
end

return npz
