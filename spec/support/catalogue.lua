-- Every op's entry in spec/samples, by family and by name. docs/testing.md describes an entry.
local lfs = require "lfs"

local catalogue = { families = {}, ops = {} }

local FIELDS = "samples large reference verify call dtypes result layouts derivatives slack"

local function by_name(a, b) return a.name < b.name end

local function read_family(name)
  local family = { name = name }
  for op, entry in pairs(require("spec.samples." .. name)) do
    assert(not catalogue.ops[op], op .. " has samples in two families")
    assert(entry.samples and #entry.samples > 0, op .. " has no samples")
    assert(entry.reference or entry.verify, op .. " has neither `reference` nor `verify`")
    local copy = { name = op, large = {}, derivatives = 2 }
    for field, value in pairs(entry) do
      assert(FIELDS:find("%f[%w]" .. field .. "%f[%W]"), op .. " has the unknown field " .. field)
      copy[field] = value
    end
    catalogue.ops[op], family[#family + 1] = copy, copy
  end
  table.sort(family, by_name)
  return family
end

for file in lfs.dir "spec/samples" do
  local name = file:match "^([%w_]+)%.lua$"
  if name then table.insert(catalogue.families, read_family(name)) end
end
table.sort(catalogue.families, by_name)

return catalogue
