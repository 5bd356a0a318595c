local expect = require "spec.support.expect"
local files = require "spec.support.files"
local gpu = require "spec.support.gpu"
local neap = require "neap"
local process = require "spec.support.process"
local small_run = require "spec.support.small_run"

local checkpoint, nn = neap.checkpoint, neap.nn

local function losses(step, first, last)
  local list = {}
  for i = first, last do
    table.insert(list, step(i))
  end
  return list
end

describe("checkpoints", function()
  local folder, path
  before_each(function()
    folder = files.make_folder()
    path = folder .. "run.safetensors"
  end)
  after_each(function() files.remove_folder(folder) end)

  local function save_after_four_steps(device)
    local run, step = small_run(1, device)
    losses(step, 1, 4)
    run.step = 4
    checkpoint.save(path, run)
    return losses(step, 5, 12)
  end

  it("resume to the same losses as a run that never stopped", function()
    local expected = save_after_four_steps()
    local run, step = small_run(2)
    assert.same({ step = 4 }, checkpoint.resume(path, run))
    assert.same(expected, losses(step, 5, 12))
  end)

  it("open on another device #cuda", function()
    if not gpu.device then return pending(gpu.absent) end
    local expected = neap.tensor(save_after_four_steps(gpu.device))
    for _, device in ipairs { gpu.device, "cpu" } do
      local run, step = small_run(2, device)
      checkpoint.resume(path, run)
      expect.close(expected, neap.tensor(losses(step, 5, 12)), 1e-4)
    end
  end)

  it("resume a compiled step, also one that was recorded before", function()
    local model = nn.Sequential { nn.Linear(3, 3), nn.Dropout(0.5) }
    local opt = neap.optim.AdamW(model:parameters(), { lr = 0.1 })
    local compiled = neap.compile(function()
      local loss = model(neap.randn(4, 3)):pow(2):mean()
      opt:zero_grad()
      loss:backward()
      opt:step()
      return loss
    end)
    local function step() return compiled():item() end
    losses(step, 1, 4)
    checkpoint.save(path, { model = model, optimizer = opt })
    local expected = losses(step, 5, 8)
    checkpoint.resume(path, { model = model, optimizer = opt })
    assert.same(expected, losses(step, 5, 8))
  end)

  for version = 1, 2 do
    it(("of version %d open"):format(version), function()
      local run, step = small_run(2)
      run.settings = { name = "é", sizes = { 5, 3 }, is_tied = true }
      local saved =
        checkpoint.resume(("spec/fixtures/checkpoint_%d.safetensors"):format(version), run)
      assert.same({ 4, math.huge }, { saved.step, saved.best })
      expect.close(saved.next_losses, neap.tensor(losses(step, 5, 12)))
    end)
  end

  it("of version 1 resume with a model's config, which has gained options", function()
    local model = neap.models.GPT2 { vocab = 4, context = 4, layers = 1, width = 2, heads = 1 }
    local causal, tied = model.config.causal, model.config.tied
    model.config.causal, model.config.tied = nil, nil
    checkpoint.save(path, { config = model.config })
    model.config.causal, model.config.tied = causal, tied
    expect.error(function() checkpoint.resume(path, { config = model.config }) end, "another run")
    local tensors, metadata = neap.load(path)
    metadata["neap.checkpoint"], metadata["neap.checksum"] = "1", nil
    neap.save(path, tensors, { metadata = metadata })
    assert.equal(4, checkpoint.resume(path, { config = model.config }).config.vocab)
  end)

  it("are refused when their end is zeros, which changes nothing", function()
    local model = nn.Linear(600, 600)
    checkpoint.save(path, { model = model })
    local bytes = files.read(path)
    local damaged = bytes:sub(1, #bytes / 2) .. ("\0"):rep(#bytes / 2)
    files.write(path, damaged)
    local before = model.weight:detach():clone()
    expect.error(function() checkpoint.resume(path, { model = model }) end, path, "checksum")
    expect.error(function() checkpoint.load(path) end, path, "damaged")
    expect.close(before, model.weight, 0)
    assert.is_true(damaged == files.read(path))
    assert.same({ 600, 600 }, neap.load(path)["model.weight"].shape)
  end)

  it("are refused when any one byte has changed", function()
    checkpoint.save(
      path,
      { step = 4, x = neap.ones(3), on = neap.ones(2):gt(0), none = neap.ones(0) }
    )
    local bytes = files.read(path)
    assert.equal(4, checkpoint.load(path).step)
    for at = 1, #bytes do
      files.write(
        path,
        bytes:sub(1, at - 1) .. string.char(bit.bxor(bytes:byte(at), 3)) .. bytes:sub(at + 1)
      )
      expect.error(function() checkpoint.resume(path, {}) end, path)
    end
  end)

  it("get a new checksum when they are edited through load and save", function()
    checkpoint.save(path, { x = neap.ones(3) })
    local tensors, metadata = neap.load(path)
    neap.save(path, { x = tensors.x * 2 }, { metadata = metadata })
    expect.close({ 2, 2, 2 }, checkpoint.load(path).x)
  end)

  it("open under any name", function()
    checkpoint.save(folder .. "run.json", { step = 1 })
    assert.same({ step = 1 }, checkpoint.load(folder .. "run.json"))
  end)

  it("hold tied weights once, and load them as one tensor", function()
    save_after_four_steps()
    assert.is_nil(neap.load(path)["model.head.weight"])
    local state = checkpoint.load(path).model
    state["embed.weight"]:fill_(7)
    assert.equal(7, state["head.weight"]:item(5, 3))
  end)

  it("keep views of one tensor, and paths that read the same, apart", function()
    local x = neap.tensor { { 1, 2 }, { 3, 4 } }
    checkpoint.save(path, { ["a.b"] = x, a = { b = x:t(), c = x[1], d = x[2] } })
    local saved = checkpoint.load(path)
    assert.same({ 2, 3 }, { saved["a.b"]:item(1, 2), saved.a.b:item(1, 2) })
    assert.same({ 1, 3 }, { saved.a.c:item(1), saved.a.d:item(1) })
  end)

  it("keep plain values exactly, and leave the random state alone unless resuming", function()
    local values = { 0.1 + 0.2, 2 ^ 53, 5e-324, -math.huge, false, 'é\0"\n', {}, { tensor = "x" } }
    checkpoint.save(path, { values = values, nan = 0 / 0, zero = -1 / math.huge })
    local first = neap.rand(1):item()
    local saved = checkpoint.load(path)
    assert.same(values, saved.values)
    assert.is_true(saved.nan ~= saved.nan and 1 / saved.zero < 0)
    assert.not_equal(first, neap.rand(1):item())
    checkpoint.resume(path, {})
    assert.equal(first, neap.rand(1):item())
  end)

  it("give nil when there is no file, and an error when it is no checkpoint", function()
    assert.is_nil(checkpoint.resume(path, {}))
    neap.save(path, { x = neap.ones(1) })
    assert.is_nil(checkpoint.resume(path .. "/inner", {}))
    expect.error(function() checkpoint.resume(path, {}) end, path, "not a checkpoint")
    neap.save(path, {}, { metadata = { ["neap.checkpoint"] = "3" } })
    expect.error(function() checkpoint.load(path) end, path, "version 3")
    neap.save(path, {}, { metadata = { ["neap.checkpoint"] = "2" } })
    expect.error(function() checkpoint.load(path) end, path, "lacks the checksum")
    neap.save(path, {}, { metadata = { ["neap.checkpoint"] = "1" } })
    expect.error(function() checkpoint.load(path) end, path, "damaged")
  end)

  it("change nothing when they do not fit", function()
    save_after_four_steps()
    local expected = losses(select(2, small_run(2)), 1, 3)
    for piece, edit in pairs {
      ["optimizer, which was not given"] = function(run) run.optimizer = nil end,
      ["no state for other"] = function(run) run.other = run.model end,
      ["step = 4, not 5"] = function(run) run.step = 5 end,
      ["which the module lacks"] = function(run) run.model = run.model.head end,
      ["optimizer does not fit"] = function(run)
        run.optimizer = neap.optim.AdamW { run.model.head.bias }
      end,
    } do
      local run, step = small_run(2)
      edit(run)
      expect.error(function() checkpoint.resume(path, run) end, "checkpoint.resume", path, piece)
      assert.same(expected, losses(step, 1, 3))
    end
  end)

  it("refuse to merge weights that were saved apart", function()
    local model = nn.Sequential { nn.Linear(2, 2), nn.Linear(2, 2) }
    checkpoint.save(path, { model = model })
    local layers = model:modules()
    layers[3].weight = layers[2].weight
    expect.error(function() checkpoint.resume(path, { model = model }) end, "ties")
  end)

  it("refuse what they cannot hold, and keep the old file", function()
    checkpoint.save(path, { step = 1 })
    local ring = {}
    ring.next = ring
    expect.error(function() checkpoint.save(path, { rate = print }) end, "rate is a function")
    expect.error(function() checkpoint.save(path, { ring = ring }) end, "holds itself")
    expect.error(function() checkpoint.save(path, { x = { 1, a = 2 } }) end, "neither a list")
    expect.error(function() checkpoint.save(path, { x = "\255" }) end, "UTF-8")
    expect.error(function() checkpoint.save(path, nn.Linear(1, 1)) end, "{ model = model")
    assert.same({ step = 1 }, checkpoint.load(path))
  end)

  it("survive a process that is killed during a save", function()
    checkpoint.save(path, { step = 1 })
    local script = [[
      local neap, ffi = require "neap", require "ffi"
      ffi.cdef "int raise(int);"
      local core = require "neap.core"
      local write = core.write_tensor
      function core.write_tensor(...) write(...) ffi.C.raise(9) end
      neap.checkpoint.save(%q, { step = 2, a = neap.ones(9), b = neap.ones(9) })
    ]]
    local output, status = process.run { "-e", script:format(path) }
    assert.equal(128 + 9, status, output)
    assert.same({ step = 1 }, checkpoint.load(path))
  end)
end)
