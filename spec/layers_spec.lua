-- Holds the `require`s and `#include`s to the layers of docs/architecture.md.
local lfs = require "lfs"

-- Lowest first. A part may use itself and those before it.
local LUA_PARTS = [[
  core base ops transforms cuda compile profile nn optim distributed
  special linalg fft distributions
  io tokenizer data sparse image audio models onnx train serve tools
]]
local C_PARTS = "core ops autograd runtime io tokenizer lua"

-- A plug-in may use these, and its own folder.
local PLUGINS_SEE = { core = true, ops = true }
local SHARED_BY = { device = "cuda" }

-- Headers that only their own part includes.
local PRIVATE = { ["autograd/node.h"] = true }

---@param parts string
---@return table<string, integer>
local function ranks_of(parts)
  local ranks, count = {}, 0
  for part in parts:gmatch "%S+" do
    count = count + 1
    ranks[part] = count
  end
  return ranks
end

---@param folder string
---@param found table<string, string>?
---@return table<string, string> texts by path
local function sources(folder, found)
  found = found or {}
  for name in lfs.dir(folder) do
    local path = folder .. "/" .. name
    local mode = not name:find "^%." and lfs.attributes(path, "mode")
    if mode == "directory" then
      sources(path, found)
    elseif mode then
      local file = assert(io.open(path))
      found[path] = file:read "*a"
      file:close()
    end
  end
  return found
end

---What is wrong with one Lua file. The main module stands beside the tools, above all the rest.
---@param path string
---@param text string
---@return string[]
local function lua_faults(path, text)
  local ranks, faults = ranks_of(LUA_PARTS), {}
  ranks.init = ranks.tools
  local own = ranks[path:match "^lua/neap/([%w_]+)"]
  if not own then return { path .. " is in no layer" } end
  for name in text:gsub("\n%s*%-%-[^\n]*", ""):gmatch "require[ (,]*[\"'](neap[%w_.]*)" do
    local rank = ranks[name == "neap" and "init" or name:match "^neap%.([%w_]+)"]
    if not rank or rank > own then faults[#faults + 1] = ("%s requires %s"):format(path, name) end
  end
  return faults
end

---What is wrong with one C or CUDA file.
---@param path string
---@param text string
---@return string[]
local function c_faults(path, text)
  local ranks, faults = ranks_of(C_PARTS), {}
  local root, own = path:match "^(%a+)/([%w_]+)/"
  if root == "src" and not ranks[own] then return { path .. " is in no layer" } end
  for quote, header in text:gmatch '#%s*include%s*(["<])([^">]+)' do
    local part = header:match "^([%w_]+)/"
    local is_allowed
    if quote == "<" then
      is_allowed = own == "lua" or not (header:find "^lua" or header == "lauxlib.h")
    elseif not part or part == own then
      is_allowed = not header:find("..", 1, true)
    elseif root == "kernels" then
      is_allowed = PLUGINS_SEE[part] or SHARED_BY[part] == own
    else
      is_allowed = ranks[part] and ranks[part] < ranks[own] and not PRIVATE[header]
    end
    if not is_allowed then faults[#faults + 1] = ("%s includes %s"):format(path, header) end
  end
  return faults
end

---@param folder string
---@param faults_of fun(path: string, text: string): string[]
local function check_all(folder, faults_of)
  local all = {}
  for path, text in pairs(sources(folder)) do
    for _, fault in ipairs(faults_of(path, text)) do
      all[#all + 1] = fault
    end
  end
  table.sort(all)
  assert(#all == 0, table.concat(all, "\n"))
end

describe("the layers", function()
  it("go one way in Lua", function() check_all("lua/neap", lua_faults) end)

  it("go one way in C", function() check_all("src", c_faults) end)

  it("show a plug-in only the core and the ops", function() check_all("kernels", c_faults) end)

  it("are checked in every form of require and include", function()
    for _, line in ipairs {
      'local nn = require "neap.nn"',
      'require("neap.io." .. name)',
      'require("neap." .. name)',
      'pcall(require, "neap.tools.plot")',
      'local neap = require "neap"',
    } do
      assert(#lua_faults("lua/neap/ops/a.lua", line) == 1, line)
    end
    assert(#lua_faults("lua/neap/stray.lua", "") == 1)
    for _, case in ipairs {
      { "src/autograd/a.c", '"lua/binding.h"' },
      { "src/autograd/a.c", '"../lua/binding.h"' },
      { "src/autograd/a.c", "<lua.h>" },
      { "src/core/a.c", '"cpu/pool.h"' },
      { "src/lua/a.c", '"autograd/node.h"' },
      { "kernels/cpu/a.c", '"runtime/program.h"' },
      { "kernels/cpu/a.c", '"cuda/launch.cuh"' },
    } do
      assert(#c_faults(case[1], "#include " .. case[2]) == 1, case[2])
    end
  end)
end)
