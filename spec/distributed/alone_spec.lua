local expect = require "spec.support.expect"
local files = require "spec.support.files"
local lfs = require "lfs"
local neap = require "neap"
local on_terminal = require "spec.support.terminal"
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

  it("tells the shells of Slurm from its jobs", function()
    local STEP = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 "
    local PTY = STEP .. "SLURM_PTY_PORT=1 "
    local ITSELF, SCRIPT = "SLURM_TASK_PID=$$ exec ", "SLURM_TASK_PID=$$ "
    local CODE = [[luajit -e 'require "neap" print(require "neap.distributed.launcher"() or 1)']]
    local function size(settings)
      local pipe = assert(io.popen(("exec </dev/null; set -a; %s%s; :"):format(settings, CODE)))
      local answer = pipe:read "*n"
      pipe:close()
      return answer
    end
    for settings, wanted in pairs {
      ["SLURM_NTASKS=4 SLURM_PROCID=0 "] = 1, -- a batch script
      [PTY] = 1,
      [PTY .. "PMI_SIZE=4 "] = 1,
      [PTY .. SCRIPT] = 1, -- a batch script that was submitted from the shell
      [STEP .. "SLURM_STEP_ID=4294967290 "] = 1, -- salloc's shell
      [STEP] = 4,
      [PTY .. ITSELF] = 4,
      [PTY .. "SLURM_PROCID=2 "] = 4,
      [PTY .. "PMIX_RANK=0 " .. SCRIPT] = 4,
      [PTY .. "OMPI_COMM_WORLD_SIZE=2 "] = 2,
      [PTY .. "MPI_LOCALNRANKS=3 PMI_SIZE=3 "] = 3,
    } do
      assert.equal(wanted, size(settings), settings)
    end
    local shell = PTY .. [[PMIX_RANK=0 sh -c 'SLURM_TASK_PID=$$ "$@"; :' sh]]
    on_terminal(
      shell,
      "-e 'print(neap.distributed.size() .. [[ in all]])'",
      function(terminal) assert.equal("1 in all", terminal:await " in all") end
    )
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
