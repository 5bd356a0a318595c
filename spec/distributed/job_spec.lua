local files = require "spec.support.files"
local mpirun = require "spec.support.mpirun"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

local CHECKS, FAIL = "spec/support/ranks/checks.lua", "spec/support/ranks/fail.lua"

on_devices("a job", function(device)
  if mpirun.absent then return pending(mpirun.absent) end
  local folder

  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  it("passes the checks that its ranks make", function()
    local output, status = mpirun.run(device == "cpu" and 3 or 2, { CHECKS, device, folder })
    assert.equal(0, status, output)
    assert.matches("passed: checkpoints", output)
  end)

  local function fails(how, pattern)
    local started = neap.clock()
    local output, status = mpirun.run(2, { FAIL, device, folder .. "run", how })
    assert.not_equal(0, status, output)
    assert.matches(pattern, output)
    assert.is_true(neap.clock() - started < 25, output)
    assert.equal(5, neap.checkpoint.load(folder .. "run").step)
  end

  it("ends when a rank is killed, and resumes from the last checkpoint", function()
    fails("kill", "signal 9")
    local output, status =
      mpirun.run(device == "cpu" and 3 or 2, { FAIL, device, folder .. "run", "exit" })
    assert.equal(0, status, output)
    assert.matches("resumed after step 5", output)
    local alone = process.run { FAIL, device, folder .. "alone", "" }
    assert.equal(assert(alone:match "weights: [^\n]*", alone), output:match "weights: [^\n]*")
  end)

  if device ~= "cpu" then
    it("ends when a GPU hangs in a graph", function() fails("stall", "waited 1 s on the GPU") end)
    return
  end

  it("ends when a rank hangs", function() fails("hang", "rank 1 has waited 1 s for the other") end)
  it("ends when a rank raises an error", function() fails("raise", "a mistake") end)
  it("ends when a rank leaves early", function() fails("leave", "rank 2 has the end of its") end)

  it("runs neap train, which goes on in a single process", function()
    local text =
      files.write(folder .. "text", ("the quick brown fox jumps over the lazy dog\n"):rep(20))
    local function command(out, steps, ...)
      return {
        "bin/neap",
        "train",
        "--text",
        text,
        "--recipe=cpu",
        "--out",
        folder .. out,
        "--steps",
        steps,
        ...,
      }
    end
    local output, status = mpirun.run(2, command("shared", "3", "--shard"))
    assert.equal(0, status, output)
    assert.equal(1, select(2, output:gsub("on 2 ranks of cpu", "")), output)
    assert.equal(1, select(2, output:gsub("best validation loss", "")), output)
    local resumed, alone = process.run(command("shared", "6")), process.run(command("alone", "6"))
    assert.matches("after step 3", resumed)
    local function loss(printed) return tonumber(printed:match "step 6: validation loss (%S+)") end
    assert.near(loss(alone), loss(resumed), 2e-4)
  end)

  it("refuses a launcher whose ranks MPI cannot see, and a bad time-out", function()
    local script = { "-e", "require('neap').distributed.rank()" }
    local alone = {
      PMI_SIZE = 4,
      OMPI_MCA_ess_singleton_isolated = 1,
      OMPI_MCA_btl = "self",
      OMPI_MCA_pml = "ob1",
    }
    assert.matches("4 ranks were started, and MPI sees 1", (process.run(script, alone)))
    assert.matches(
      "NEAP_TIMEOUT must be",
      (process.run(script, { PMI_SIZE = 4, NEAP_TIMEOUT = "soon" }))
    )
  end)
end)
