-- Debian 12's LuaJIT compiles `local a = ...` and `(...)` to read one argument too far, if that has
-- the same type. It gets `select(1, ...)` right.
local names = require("jit.vmdef").bcnames
local util = require "jit.util"

local function find_in(proto, path, found)
  local info = util.funcinfo(proto)
  for pc = 1, info.bytecodes - 1 do
    local code = util.funcbc(proto, pc)
    local at = bit.band(code, 255) * 6
    if names:sub(at + 1, at + 4) == "VARG" and bit.rshift(code, 24) > 1 then
      found[#found + 1] = path .. ":" .. util.funcinfo(proto, pc).currentline
    end
  end
  for i = -1, -info.gcconsts, -1 do
    local constant = util.funck(proto, i)
    if type(constant) == "proto" then find_in(constant, path, found) end
  end
  return found
end

describe("the library's Lua", function()
  it("takes no fixed number of values from `...`", function()
    assert.same({ "a:1" }, find_in(loadstring "return function(...) return (...) end", "a", {}))
    local found, paths = {}, assert(io.popen "find lua -name '*.lua'")
    for path in paths:lines() do
      find_in(assert(loadfile(path)), path, found)
    end
    paths:close()
    assert.same({}, found)
  end)
end)
