local cases = require "spec.support.ranks.cases"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local mpirun = require "spec.support.mpirun"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

local SCRIPT = "spec/support/ranks/train.lua"

on_devices("data-parallel training", function(device)
  if mpirun.absent then return pending(mpirun.absent) end
  local sizes, folder = device == "cpu" and { 2, 3 } or { 2 }, nil

  local function weights(rank, size)
    return neap.load(("%s%d of %d.safetensors"):format(folder, rank, size))
  end

  -- The weights of one process with the whole batch are those of the case named `like`.
  local function check(case, like, size)
    local alone, first, count = weights(1, 1), weights(1, size), 0
    local tolerance = device ~= "cpu" and case.gpu_tolerance or case.tolerance or 1e-5
    for key, x in pairs(first) do
      local owner, name = key:match "(.*)/(.*)"
      if owner == case.name then
        expect.close(alone[like .. "/" .. name], x, tolerance)
        for rank = 2, size do
          assert.is_true(x:to_bytes() == weights(rank, size)[key]:to_bytes(), key)
        end
        count = count + 1
      end
    end
    assert.is_true(count > 5)
  end

  lazy_setup(function()
    folder = files.make_folder()
    local output, status = process.run { SCRIPT, device, folder, folder .. "1.checkpoint" }
    assert.equal(0, status, output)
    for _, size in ipairs(sizes) do
      output, status =
        mpirun.run(size, { SCRIPT, device, folder, folder .. size - 1 .. ".checkpoint" })
      assert.equal(0, status, output)
    end
  end)

  lazy_teardown(function() files.remove_folder(folder) end)

  for _, size in ipairs(sizes) do
    for _, case in ipairs(cases) do
      it(
        ("gives %d ranks the same bits, and one process's weights: %s"):format(size, case.name),
        function() check(case, case.name, size) end
      )
    end

    it(
      ("resumes on %d ranks what %d saved"):format(size, size - 1),
      function() check(cases.RESUMED, "eager", size) end
    )
  end

  it("resumes in a single process what sharded ranks saved", function()
    local alone = weights(1, 1)
    local model = cases.train(cases.RESUMED, device, folder .. sizes[#sizes] .. ".checkpoint")
    for name, x in pairs(model:state_dict()) do
      expect.close(alone["eager/" .. name], x:to "cpu")
    end
  end)
end)
