local help = require "neap.tools.help"
local methods = require "neap.ops.tensor"
local reference = require "neap.tools.help.reference"

describe("the reference", function()
  it("gives help for every public name, with an example for every op", function()
    for name in pairs(reference.public()) do
      local text = assert(help.text(name))
      local plain = name:match "[%w_]*$":gsub("_$", "")
      assert.matches(plain, text, 1, true)
      if methods[name] then assert.matches("Example:.*[.:]" .. plain .. "_?%(", text) end
    end
  end)

  it("gives an editor a described definition of every public name", function()
    local text, globals = require "neap.tools.help.annotations"(), {}
    assert(load(text, "definitions", "t", globals))()
    for name in pairs(reference.public()) do
      local value = globals.neap
      for part in name:gmatch "[^.]+" do
        value = value[part]
      end
      assert.is_function(value, name)
    end
    assert.matches("%-%-%-`x:topk[^\n]*\n.-function Tensor:topk%(k, dim, options, ...%)", text)
    assert.is_nil(text:match "\n\n%-%-%-\n[^\n]*\n[^\n]*")
  end)
end)
