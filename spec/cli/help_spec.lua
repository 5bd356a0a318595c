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

  it(
    "shows the example of a name's own section, and never one from elsewhere on its page",
    function()
      assert.matches("Example:.*nn.LSTM", help.text "nn.GRU")
      assert.is_nil(help.text("nn.init.orthogonal_"):find "Example:")
    end
  )
end)
