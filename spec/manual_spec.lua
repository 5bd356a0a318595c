-- Runs the examples in the manual.
local lfs = require "lfs"
local neap = require "neap"

describe("the manual", function()
  for name in lfs.dir "docs/reference" do
    local file = name:find "%.md$" and assert(io.open("docs/reference/" .. name))
    local text = file and file:read "*a" or ""
    if file then file:close() end
    if text:find "```lua" then
      it("has examples that run in " .. name, function()
        local globals = { neap = neap, nn = neap.nn, optim = neap.optim, print = tostring }
        setmetatable(globals, { __index = _G })
        for code in text:gmatch "```lua\n(.-)```" do
          assert.has_no.errors(assert(load(code, name, "t", globals)))
        end
      end)
    end
  end
end)
