-- `make test-ranks` runs every check of the script, on 2, 3 and 4 ranks.
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local mpirun = require "spec.support.mpirun"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

local CHECKS, FAIL = "spec/support/ranks/sharding.lua", "spec/support/ranks/fail.lua"
local FIXTURE = "spec/fixtures/checkpoint_3.safetensors"

local folder

local function use_folders()
  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)
end

on_devices("sharded training", function(device)
  if mpirun.absent then return pending(mpirun.absent) end
  use_folders()

  local function passes(ranks, ...)
    local output, status = mpirun.run(ranks, { CHECKS, device, folder, ... })
    assert.equal(0, status, output)
    for _, name in ipairs { ... } do
      assert.matches("passed: [^\n]*" .. name, output)
    end
  end

  it("gives one process's losses and weights, and resumes on another number of ranks", function()
    if device == "cpu" then
      passes(4, "GPT2, both", "GPT2, hybrid", "LoRA, both", "Muon, compiled, both", "of GPT2")
    else
      passes(2, "GPT2, s", "LoRA, s", "Muon, compiled, s", "half precision")
    end
    local ranks = device == "cpu" and 3 or 2
    passes(
      ranks,
      "of GPT2",
      "module, s",
      "module, compiled, sharded",
      "whole checkpoint",
      "folder",
      "groups",
      "loss across",
      "refusals",
      "complex",
      "state that moves",
      "other uses",
      "learned masks",
      "module, optimizer"
    )
  end)

  if device ~= "cpu" then return end

  it("keeps the last checkpoint when a rank fails during a save", function()
    local path = folder .. "run"
    for how, message in pairs { kill_saving = "rank 1 .*signal 9", raise_saving = "a mistake" } do
      local output, status = mpirun.run(2, { FAIL, device, path, how, "shard_weights" })
      assert.not_equal(0, status, output)
      assert.matches(message, output)
      assert.equal(5, neap.checkpoint.load(path).step)
    end
    local resumed, alone =
      process.run { FAIL, device, path, "" }, process.run { FAIL, device, folder .. "alone", "" }
    assert.matches("resumed after step 5", resumed)
    assert.equal(assert(alone:match "weights: [^\n]*", alone), resumed:match "weights: [^\n]*")
    assert.same({ "alone", "run" }, files.list(folder))
  end)
end)

describe("a sharded checkpoint", function()
  use_folders()

  local function copy()
    process.shell('cp -r "$1" "$1.shards" "$2"', FIXTURE, folder)
    local path = folder .. "checkpoint_3.safetensors"
    return path, path .. ".shards/save-1-rank-3.safetensors"
  end

  it("of version 3, from 4 ranks with split layers, opens in one process", function()
    local model = neap.nn.Sequential(neap.nn.Linear(3, 2), neap.nn.Linear(2, 3))
    assert.same({ step = 7 }, neap.checkpoint.resume(FIXTURE, { model = model }))
    local loaded = neap.checkpoint.load(FIXTURE).model
    for i, entry in ipairs(model:named_parameters()) do
      local wanted = neap.arange(1, entry[2]:numel()):view(entry[2].shape) * i
      assert.same(wanted:totable(), entry[2]:totable())
      assert.same(wanted:totable(), loaded[entry[1]]:totable())
    end
  end)

  it("is refused if a rank's file is damaged, from another save or missing", function()
    local path, shard = copy()
    local function load() neap.checkpoint.load(path) end
    files.write(shard, files.read(shard):sub(1, -2) .. "\1")
    expect.error(load, "rank-3", "do not match its checksum")
    files.write(shard, files.read((shard:gsub("rank%-3", "rank-2"))))
    expect.error(load, "rank-3", "from another save")
    os.remove(shard)
    expect.error(load, "it lacks", "rank-3")
  end)

  it("is refused if its index does not fit its files", function()
    local path = copy()
    local tensors, metadata = neap.load(path)
    metadata["neap.shards"] = metadata["neap.shards"]:gsub('"shape":%[3%]', '"shape":[3000000000]')
    neap.save(path, tensors, { metadata = metadata })
    expect.error(function() neap.checkpoint.load(path) end, "neap.shards is damaged")
  end)
end)
