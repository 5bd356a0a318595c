-- Runs the examples in the manual.
local files = require "spec.support.files"
local lfs = require "lfs"
local neap = require "neap"
local reference = require "neap.tools.help.reference"
local result = require "spec.support.result"

local function run_examples(path, text, scratch)
  local globals = { neap = neap, nn = neap.nn, optim = neap.optim, print = tostring }
  setmetatable(globals, { __index = _G })
  local function new_file() return files.write(scratch .. #files.list(scratch), "") end
  globals.os = setmetatable({ tmpname = new_file }, { __index = os })
  local blocks = {}
  for code in text:gmatch "```lua\n(.-)```" do
    blocks[#blocks + 1] = code
  end
  -- A guide is read from the top, so its blocks share their locals.
  if not path:find "reference" then blocks = { table.concat(blocks) } end
  for _, code in ipairs(blocks) do
    assert.has_no.errors(assert(load(code, path, "t", globals)))
  end
end

describe("the manual", function()
  for _, folder in ipairs { "docs/reference/", "docs/guide/" } do
    for name in lfs.dir(folder) do
      local text = name:find "%.md$" and files.read(folder .. name) or ""
      if text:find "```lua" then
        it("has examples that run in " .. name, function()
          local scratch = files.make_folder()
          finally(function() os.execute(("rm -r '%s'"):format(scratch)) end)
          run_examples(folder .. name, text, scratch)
        end)
      end
    end
  end

  it("gives the true result beside each op's example", function()
    local count = 0
    for code, wanted in reference.page("examples.md"):gmatch "\n([^\n]*) %-%-> ([^\n]*)" do
      assert.equal(wanted, result(code), code)
      count = count + 1
    end
    assert.is_true(count > 150)
  end)
end)
