-- Fails when an op lacks samples, a gradient rule or an entry in the manual.
local catalogue = require "spec.support.catalogue"
local core = require "neap.core"
local lfs = require "lfs"
local neap = require "neap"
local rule = require "neap.ops.rule"

require "neap.fft.transforms"
require "neap.linalg.primitives"
require "neap.ops.diagonals"
require "neap.sparse.primitives"
require "neap.special.derivatives"

local function refuse(names, complaint)
  table.sort(names)
  assert(#names == 0, ("%s: %s"):format(complaint, table.concat(names, ", ")))
end

local function is_callable(value)
  return type(value) == "function" or (getmetatable(value) or {}).__call ~= nil
end

-- The ops are the methods of tensors and the functions that make tensors.
local function op_names()
  local names = {}
  for _, family in ipairs { require "neap.ops.tensor", (require "neap.ops.create") } do
    for name in pairs(family) do
      names[name] = true
    end
  end
  for name in ("backward register_hook seed free to_bytes data_ptr to_dlpack"):gmatch "%S+" do
    names[name] = nil
  end
  names.to_sparse, names.to_sparse_csr, names.to_sparse_csc = nil, nil, nil -- see spec/sparse
  return names
end

-- Every public function and class, as it is written after "neap.".
local function public_names(owner, prefix, names)
  for name, value in pairs(owner) do
    if is_callable(value) then
      names[prefix .. name] = true
    elseif type(value) == "table" then
      public_names(value, prefix .. name .. ".", names)
    end
  end
  return names
end

local function pages()
  local texts = {}
  for name in lfs.dir "docs/reference" do
    if name:find "%.md$" then
      local file = assert(io.open("docs/reference/" .. name))
      texts[name] = file:read "*a"
      file:close()
    end
  end
  return texts
end

-- The names that begin a piece of inline code, such as `nn.Linear(...)` or `x:sum()`.
local function documented_names()
  local names = {}
  for _, text in pairs(pages()) do
    for code in text:gsub("```.-```", ""):gmatch "`([^`]+)`" do
      names[code:gsub("^neap%.", ""):gsub("^%w+:", ""):match "^[%w_.]*"] = true
    end
  end
  return names
end

-- The names that `known` has neither as they are nor as the in-place form of another.
local function lacking(names, known)
  local missing = {}
  for name in pairs(names) do
    local plain = name:match "^(.*)_$"
    if not known[name] and not (plain and names[plain]) then table.insert(missing, name) end
  end
  return missing
end

describe("coverage", function()
  it(
    "has samples for every op",
    function() refuse(lacking(op_names(), catalogue.ops), "no entry in spec/samples") end
  )

  it("has a gradient rule, or a mark that there is none, for every primitive", function()
    local known = {}
    for name in pairs(core.ops) do
      known[name] = rule.kinds[name] or core.is_constant(name)
    end
    refuse(lacking(core.ops, known), "no rule.each, rule.all or rule.last, and no NO_GRADIENT")
  end)

  it(
    "has an entry in the manual for every public name",
    function()
      refuse(lacking(public_names(neap, "", {}), documented_names()), "not in docs/reference")
    end
  )

  it("links every page of the manual from its index", function()
    local texts, missing = pages(), {}
    for name in pairs(texts) do
      local is_linked = name == "README.md" or texts["README.md"]:find("(" .. name .. ")", 1, true)
      if not is_linked then table.insert(missing, name) end
    end
    refuse(missing, "not in docs/reference/README.md")
  end)
end)
