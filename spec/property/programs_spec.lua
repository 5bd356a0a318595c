-- Random programs give the same values, writes and gradients however they are run.
local each_seed = require "spec.support.seeds"
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local program = require "spec.support.program"

local function for_programs(profile, count, check, device)
  local judged = 0
  each_seed(count, function(seed)
    local written = program.write(profile, seed)
    if not written then return end
    judged = judged + 1
    local ok, message = pcall(check, written)
    if not ok then error(message .. "\n" .. program.text(written, device), 0) end
  end)
  assert.is_true(judged > 0)
end

local function hold_compiled(written, device, eager)
  program.compare(written, "compiled", program.run(written, device, neap.compile), eager)
end

describe("random programs", function()
  it("of small tensors match a plain reference, eager and compiled", function()
    for_programs(program.small, 200, function(written)
      local eager = program.run(written, "cpu")
      program.compare(written, "eager", eager, program.run_plain(written))
      hold_compiled(written, "cpu", eager)
    end)
  end)

  it("of wide rows are the same when compiled", function()
    for_programs(program.wide, 80, function(written) program.check(written, "cpu") end)
  end)

  it("are the same when planned for sm_90", function()
    local function compile(fn) return interpret(fn, 2) end
    for _, profile in ipairs { program.small, program.wide } do
      for_programs(profile, 80, function(written) program.check(written, "cpu", compile) end)
    end
  end)

  it("are printed as scripts that run", function()
    for_programs(
      program.wide,
      10,
      function(written) assert(loadstring(program.text(written)))() end
    )
  end)

  it("show an error of a few roundings in a small gradient", function()
    local written = {
      inputs = {
        { name = "x", dtype = "bfloat16", shape = { 64, 96 }, seed = 1, is_leaf = true },
        { name = "ids", dtype = "int64", shape = { 64 }, seed = 2, highest = 96 },
      },
      tolerance = 2 ^ -6,
    }
    local function run(factor)
      written.source = ("return function() backward(x:cross_entropy(ids) * %s) end, {}"):format(
        factor
      )
      return program.run(written, "cpu")
    end
    assert.error_matches(
      function() program.compare(written, "scaled", run(1.05), run(1)) end,
      "the gradient of x"
    )
  end)
end)

describe("random programs #cuda", function()
  if not gpu.device then return pending(gpu.absent) end

  for _, case in ipairs { { "small tensors", program.small, 12 }, { "wide rows", program.wide, 16 } } do
    it(("of %s match the CPU, eager and compiled"):format(case[1]), function()
      for_programs(case[2], case[3], function(written)
        local eager = program.run(written, gpu.device)
        program.compare(written, "eager", eager, program.run(written, "cpu"))
        hold_compiled(written, gpu.device, eager)
      end, gpu.device)
    end)
  end
end)
