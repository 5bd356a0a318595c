local ffi = require "ffi"
local files = require "spec.support.files"
local lfs = require "lfs"
local mpirun = require "spec.support.mpirun"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

pcall(ffi.cdef, "int raise(int signal);")

local ANIMALS = { "fox", "dog", "heron", "otter", "crème caramel" }
local CHECKPOINT = "/training/checkpoint.safetensors"

local function write_data(folder)
  local lines = {}
  for i = 1, 400 do
    lines[i] = ('{"text": "The %s sees %d of the %s."}'):format(
      ANIMALS[i % 5 + 1],
      i,
      ANIMALS[i % 3 + 1]
    )
  end
  lfs.mkdir(folder .. "data")
  files.write(folder .. "data/a.jsonl", table.concat(lines, "\n"))
  files.write(folder .. "data/b.txt", ("The fox jumps over the dog.\n"):rep(30))
end

on_devices("pretraining", function(device)
  local folder

  before_each(function()
    folder = files.make_folder()
    write_data(folder)
  end)
  after_each(function() files.remove_folder(folder) end)

  local function pretrain(out, options)
    options.data, options.out, options.device =
      options.data or folder .. "data", folder .. out, device
    return neap.train.pretrain(options)
  end

  local function small(options)
    for name, value in pairs { depth = 1, vocab = 300, context = 32, batch = 6, steps = 8 } do
      options[name] = options[name] or value
    end
    return options
  end

  local function command(out, ...)
    local flags = "--depth 1 --vocab 300 --context 32 --batch 6 --precision float32 --device "
      .. device
    local words = { "bin/neap", "train", "--data", folder .. "data", "--out", folder .. out, ... }
    for word in flags:gmatch "%S+" do
      words[#words + 1] = word
    end
    return words
  end

  it("learns, and leaves a folder that neap generate and neap eval open", function()
    local output, status = process.run(command("run", "--steps", "60"))
    assert.equal(0, status, output)
    assert.matches(
      "60/60  0:00 left  loss [%d.]+  [%d.]+ bits/byte  %d+ tokens/s  %d+%% of peak",
      output
    )
    assert.is_true(tonumber(output:match "step 60: validation loss (%S+)") < 2, output)
    assert.matches("which writes:\n\n.*The ", output)
    assert.matches("tfevents", files.list(folder .. "run/training/logs")[1])
    local model = { "--model", folder .. "run", "--device", device }
    output =
      process.run { "bin/neap", "generate", "--prompt", "The otter", "--top-k", "1", unpack(model) }
    assert.matches("^The otter sees ", output)
    output = process.run { "bin/neap", "eval", "--data", folder .. "data/a.jsonl", unpack(model) }
    assert.is_true(tonumber(output:match "bits per byte +(%S+)") < 1.5, output)
  end)

  it("resumes to the same bits from its data and folder alone", function()
    pretrain("whole", small { seed = 5, lr = 0.01, micro_batch = 4 })
    local function on_event(event)
      return event.kind == "step" and event.step == 1 and ffi.C.raise(15)
    end
    local outcome =
      pretrain("broken", small { seed = 5, lr = 0.01, micro_batch = 4, on_event = on_event })
    assert.same({ 2, 15 }, { outcome.step, outcome.signal })
    assert.equal(8, pretrain("broken", {}).step)
    for _, name in ipairs { CHECKPOINT, "/model.safetensors" } do
      assert.is_true(
        files.read(folder .. "whole" .. name) == files.read(folder .. "broken" .. name),
        name
      )
    end
  end)

  it("takes the same steps in any number of passes", function()
    local function loss(micro_batch)
      local options = small { batch = 7, micro_batch = micro_batch, precision = "float32" }
      return pretrain("run" .. micro_batch, options).validation.loss
    end
    assert.near(loss(7), loss(2), 2e-3)
  end)

  it("takes another run's corpus, or its tokenizer", function()
    local wanted = pretrain("first", small {}).validation.loss
    for out, source in pairs {
      a = { data = folder .. "first/training/corpus" },
      b = { tokenizer = folder .. "first" },
    } do
      small(source).vocab = nil
      assert.equal(wanted, pretrain(out, source).validation.loss)
    end
  end)

  it("refuses what would spoil a folder, and changes nothing in it", function()
    pretrain("run", small {})
    local before = files.read(folder .. "run" .. CHECKPOINT)
    assert.error_matches(
      function() pretrain("run", { depth = 2 }) end,
      "a run with depth = 1, not 2"
    )
    files.write(folder .. "data/c.txt", "More text.")
    assert.error_matches(function() pretrain("run", {}) end, "was trained on other tokens")
    assert.is_true(before == files.read(folder .. "run" .. CHECKPOINT))
    assert.equal(401, neap.data.corpus(folder .. "run/training/corpus").documents)
    os.remove(folder .. "data/c.txt")
    os.rename(folder .. "data", folder .. "moved")
    assert.equal(9, pretrain("run", { data = folder .. "moved", steps = 9 }).step)
    assert.same(
      { "checkpoint.safetensors", "corpus", "logs" },
      files.list(folder .. "run/training")
    )
    os.rename(folder .. "moved", folder .. "data")
    assert.equal(9, pretrain("run", { data = folder .. "run/training/corpus" }).step)
    os.remove(folder .. "run" .. CHECKPOINT)
    assert.error_matches(function() pretrain("run", small {}) end, "already holds a model")
    assert.error_matches(function() pretrain("data/b.txt", small {}) end, "is a file, not a folder")
  end)

  it("keeps a second run out of its folder, until it has ended or failed", function()
    local problem
    local function on_event(event)
      if event.kind ~= "start" then return end
      problem = select(2, pcall(pretrain, "run", small { seed = 2 }))
      error "a failure"
    end
    assert.is_false((pcall(pretrain, "run", small { on_event = on_event })))
    assert.matches("another run is writing to", problem)
    assert.equal(1, pretrain("run", small { steps = 1 }).step)
  end)

  it("refuses a folder inside its data, and makes nothing there", function()
    local _, problem = pcall(pretrain, "data/runs/first", small {})
    assert.matches("first is inside the data", problem)
    assert.is_nil((io.open(folder .. "data/runs")))
  end)

  it("says that it has passed the steps asked for, and keeps its own length", function()
    local notes = {}
    local function on_event(event) notes[#notes + 1] = event.kind == "note" and event.text or nil end
    pretrain("run", small { steps = 3 })
    assert.equal(3, pretrain("run", { steps = 2, on_event = on_event }).step)
    assert.matches("at step 3, which is past 2", notes[1])
    assert.equal(3, neap.checkpoint.load(folder .. "run" .. CHECKPOINT).steps)
  end)

  it("explains data that is missing or too short", function()
    assert.error_matches(
      function() pretrain("run", { data = folder .. "none" }) end,
      "No such file"
    )
    assert.same({ "data" }, files.list(folder))
    local brief = files.write(folder .. "brief.txt", "brief")
    assert.error_matches(function() pretrain("run", { data = brief }) end, "too short")
  end)

  it("gives under mpirun the loss of one process", function()
    if mpirun.absent then return pending(mpirun.absent) end
    local shared, status = mpirun.run(2, command("shared", "--steps", "6", "--shard"))
    assert.equal(0, status, shared)
    assert.equal(1, select(2, shared:gsub("which writes", "")), shared)
    local function loss(printed) return tonumber(printed:match "step 6: validation loss (%S+)") end
    assert.near(loss(process.run(command("alone", "--steps", "6"))), loss(shared), 2e-3)
  end)
end)
