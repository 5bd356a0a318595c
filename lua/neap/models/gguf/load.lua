-- A model from a GGUF file. Its matrices keep their blocks, unless they are to be expanded, and on
-- the CPU they stay in the file.
local Header = require "neap.io.gguf.header"
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local families = require "neap.models.gguf.families"
local file = require "neap.io.file"
local gguf = require "neap.io.gguf"
local models = require "neap.models"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local paths = require "neap.nn.paths"
local quantized = require "neap.ops.quantized"
local rope = require "neap.models.gguf.rope"
local settings = require "neap.models.gguf.settings"

---@param header neap.GgufHeader
---@return neap.GgufFamily
local function family_of(header)
  local name = header:get("general.architecture", "string")
    or header.reader:fail "it names no architecture"
  local family, known = families.find("name", name)
  local message = "the architecture %s is not supported; neap has %s"
  return family or header.reader:fail(message, check.describe(name), known)
end

---Checks that the file has each of the model's tensors, and no others.
---@param header neap.GgufHeader
---@param family neap.GgufFamily
---@param model Module
---@return table<string, neap.GgufLink[]> by the model's names
local function match(header, family, model)
  local reader, links_of, is_used = header.reader, {}, { [rope.FACTORS] = family.has_rope_factors }
  is_used[rope.SHORT], is_used[rope.LONG] = family.has_long_rope, family.has_long_rope
  for _, named in ipairs(model:named_parameters()) do
    links_of[named[1]] = families.links(family, model, named[1], named[2].shape)
    for _, link in ipairs(links_of[named[1]]) do
      local entry = header.named[link.name] or reader:fail("it lacks %s", link.name)
      local found, wanted = check.shape_text(entry.shape), check.shape_text(link.shape)
      if found ~= wanted then
        reader:fail("%s has shape %s, and the metadata needs %s", link.name, found, wanted)
      end
      is_used[link.name] = true
    end
  end
  for _, entry in ipairs(header.entries) do
    if not is_used[entry.name] then
      reader:fail("neap's %s has no place for %s", family.class, entry.name:sub(1, 200))
    end
    gguf.type_of(reader, entry)
    reader.part = nil
  end
  return links_of
end

---@param header neap.GgufHeader
---@param links neap.GgufLink[]
---@return neap.WeightPart[]
local function read_parts(header, links)
  local list = {}
  for i, link in ipairs(links) do
    list[i] = gguf.read_part(header.reader, header.named[link.name], true)
    list[i].interleaved = link.interleaved
  end
  return list
end

---@param header neap.GgufHeader
---@param links neap.GgufLink[]
---@param parameter Tensor uninitialised
local function expand_into(header, links, parameter)
  local pieces = {}
  for i, part in ipairs(read_parts(header, links)) do
    pieces[i] = quantized.expand(part, "float32"):view(links[i].shape)
  end
  local x = pieces[2] and neap.cat(pieces, links[1].is_stack and 2 or 1) or pieces[1]
  if links[1].is_stack then x = x:transpose(2, 3):contiguous() end
  if links[1].shift then x = x - links[1].shift end
  x = x:to(parameter.device):to(parameter.dtype):detach()
  x.requires_grad = true
  core.set_data(parameter, x)
  absent.note_made(parameter)
end

---@param header neap.GgufHeader
---@param options table see `models.load`
---@return Module
---@return neap.GgufHeader
local function read(header, options)
  gguf.refuse_split(header)
  local reader, family = header.reader, family_of(header)
  local c = settings.read(header, family)
  c.device, c.dtype, c.uninitialised = options.device, options.dtype or "float32", true
  c.dropout, c.recompute = options.dropout, options.recompute
  local ok, model = pcall(models[family.class] --[[@as function]], c)
  if not ok then reader:fail("%s", check.cause(model)) end
  local links_of = match(header, family, model)
  model.config.rope_scaling = c.rope_base and rope.read(header, family, c)
  parts.follow_config(model)

  local stays = not options.dtype
  paths.replace(model, check.is_tensor, function(parameter, name)
    if stays and families.is_matrix(name, parameter.shape) then
      return quantized.new(read_parts(header, links_of[name])):to(parameter.device)
    end
    core.keep(core.mark(), expand_into(header, links_of[name], parameter))
    return parameter
  end)
  reader.part = nil
  return model, header:keep(stays and model.tokens.weight.device == "cpu")
end

---@param path string
---@param options table see `models.load`
---@return Module
---@return neap.GgufHeader header from which saving takes the keys that neap does not use
return function(path, options) return file.read("load", path, Header.with, read, options) end
