local check = require "neap.base.check"
local files = require "spec.support.files"
local neap = require "neap"
local reference = require "neap.tools.help.reference"
local signatures = require "neap.tools.help.signatures"

describe("the definitions for editors", function()
  local text, tags = "", {}

  setup(function()
    text = require "neap.tools.help.annotations"()
    for block in text:gmatch "(.-)\n\n" do
      local name = block:match "\nfunction (%S-)%([^\n]*end$"
      if name then tags[name] = block:match "\n(%-%-%-@.*)\nfunction" or "" end
    end
  end)

  local function options_of(name) return text:match("@class " .. name .. ".options\n(.-)\n\n") end

  it("have every public name, with a description", function()
    local globals = {}
    assert(load(text, "definitions", "t", globals))()
    for name in pairs(reference.public()) do
      local value = globals.neap
      for part in name:gmatch "[^.]+" do
        value = value[part]
      end
      assert.is_function(value, name)
    end
    assert.is_function(globals.neap.models.Whisper)
    assert.matches("%-%-%-`x:topk[^\n]*\n.-function neap.topk%(x, k, dim, options%)", text)
    assert.matches("\nTensor.topk = neap.topk\n", text, 1, true)
    assert.is_nil(text:match "\n\n%-%-%-\n[^\n]*\n[^\n]*")
  end)

  it("fit in a file that the language server reads", function() assert.is_true(#text < 480e3) end)

  it("give the types that each function checks", function()
    assert.equal(
      [[
---@param x neap.Tensor
---@param dims? integer|integer[]|neap.sum.options
---@param options? neap.sum.options
---@return neap.Tensor]],
      tags["neap.sum"]
    )
    assert.equal("---@field dtype? string\n---@field keepdim? boolean", options_of "neap.sum")
    for name, wanted in pairs {
      ["neap.add"] = "@param b neap.Operand\n",
      ["neap.zeros"] = "@param ... integer|neap.zeros.options\n",
      ["neap.nn.Linear"] = "@param outputs integer\n",
      ["neap.nn.Softmax"] = "@param dim? ",
      ["neap.optim.SGD"] = "@return neap.Optimizer",
      ["neap.linalg.solve"] = "@param b neap.Tensor\n",
      ["neap.fft.rfft"] = "@param x neap.Tensor\n",
      ["neap.special.polygamma"] = "@param n integer\n",
      ["neap.distributions.Normal"] = "@return neap.Distribution",
      ["tok:encode"] = "@param text string\n",
    } do
      assert.matches(wanted, tags[name], 1, true)
    end
    assert.matches("@field top_p? number", options_of "neap.model.generate", 1, true)
  end)

  it("keep quoted words and `self`, and have every method of a sparse matrix", function()
    assert.matches('"stalled"|"not finite"', text, 1, true)
    assert.is_nil(text:match "fun%(any")
    local class = text:match "@class neap.SparseMatrix.-\n\n"
      .. text:match "@class neap.sparse.algebra.-\n\n"
    for name in pairs(require("neap.sparse.matrix").methods) do
      assert.matches("@field " .. name .. " fun", class, 1, true)
    end
  end)

  it("have a type for every kind of argument", function()
    local kinds = files.read("lua/neap/base/check.lua"):match "\nlocal kinds = (%b{})"
    for kind in kinds:gmatch "\n  (%a+) = " do
      assert.is_string(signatures.TYPES[kind], kind)
    end
  end)

  it("leave a parameter untyped only where it may be anything", function()
    local untyped = {}
    for name, lines in pairs(tags) do
      -- What is handed on to the caller's own function has no type of ours.
      if lines:find "@param %S+ any" and not lines:find "@param fn " then untyped[name] = true end
    end
    local wanted = "neap.distributed.print, neap.is_tensor, neap.models.Pooling, neap.nn.Identity"
    assert.equal(wanted, check.key_list(untyped))
  end)

  it("declare each type that they use", function()
    local known = {}
    for tag, name in text:gmatch "\n%-%-%-@(%a+) ([%w_.]+)" do
      known[name] = known[name] or tag == "class" or tag == "alias"
    end
    for line in text:gmatch "\n%-%-%-@[^\n#]*" do
      for name in line:gmatch "neap%.[%w_.]+" do
        assert(known[name], name)
      end
    end
  end)

  it("give the results that each op's example has", function()
    local wrong, globals = {}, setmetatable({ neap = neap }, { __index = _G })
    for name in pairs(require "neap.ops.tensor") do
      local line = reference.example(name, reference.find(name)) or ""
      if line:find "^neap[^\n]*$" then
        local results = {}
        for kind, more in tags["neap." .. name]:gmatch "@return (%S+) ?(%.?)" do
          results[#results + 1], results.rest = kind, more ~= "" and kind or nil
        end
        for i, value in ipairs { assert(load("return " .. line, name, "t", globals))() } do
          local kind = results[i] or results.rest
          local says_tensor = kind == "neap.Tensor" or kind == "neap.Tensor?"
          if kind ~= "any" and says_tensor ~= neap.is_tensor(value) then wrong[name] = true end
        end
      end
    end
    assert.equal("none", check.key_list(wrong))
  end)
end)
