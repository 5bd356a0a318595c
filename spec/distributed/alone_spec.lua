local expect = require "spec.support.expect"
local files = require "spec.support.files"
local lfs = require "lfs"
local neap = require "neap"
local process = require "spec.support.process"

local distributed = neap.distributed

describe("distributed, with no launcher,", function()
  it("is a job of one rank", function()
    local x = neap.tensor { { 1, 2 }, { 3, 4 } }
    assert.same({ 1, 1 }, { distributed.rank(), distributed.size() })
    assert.equal(neap.best_device(), distributed.device())
    for name in ("all_reduce broadcast all_gather reduce_scatter"):gmatch "%S+" do
      expect.close(x * 2, distributed[name](x):mul_(2))
    end
    local rows, weight = distributed.split(x, { uneven = true })
    assert.same({ { { 1, 2 }, { 3, 4 } }, 1 }, { rows:totable(), weight })
  end)

  it("refuses what a larger job would", function()
    local x, model = neap.ones(2), neap.nn.Linear(1, 1)
    expect.error(function() distributed.all_reduce(x, { op = "prod" }) end, "not 'prod'")
    expect.error(function() distributed.all_reduce(x:to "bool") end, "x is bool")
    expect.error(function() distributed.all_reduce(x:to "int64", { op = "mean" }) end, "a float")
    expect.error(function() distributed.all_reduce_(model.weight) end, "no_grad")
    expect.error(function() distributed.broadcast(x, { from = 2 }) end, "ranks 1..1")
    expect.error(function() distributed.split(x, neap.ones(3)) end, "tensor 2 has 3")
    expect.error(function() distributed.parallel(model, model:parameters()) end, "an optimizer")
    expect.error(function() distributed.set_timeout(0) end, "above 0")
    expect.error(neap.compile(distributed.barrier), "cannot wait")
  end)

  it("names the package that a launched job lacks", function()
    files.with_folder(function(folder)
      local core = files.read(package.searchpath("neap.core", package.cpath))
      assert(lfs.mkdir(folder .. "neap"))
      files.write(folder .. "neap/core.so", core)
      local function run(tasks)
        local environment = { NEAP_BUILD = folder, SLURM_STEP_NUM_TASKS = tasks }
        return (process.run({ "-e", "print(require('neap').distributed.size())" }, environment))
      end
      local one, two = run(1), run(2)
      os.remove(folder .. "neap/core.so")
      assert.equal("1\n", one)
      assert.matches("built without MPI; install MPI (Debian's libopenmpi-dev)", two, 1, true)
    end)
  end)
end)
