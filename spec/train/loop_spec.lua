local ffi = require "ffi"
local files = require "spec.support.files"
local neap = require "neap"

local nn, optim, train = neap.nn, neap.optim, neap.train
pcall(ffi.cdef, "int raise(int signal);")

local function job(options)
  neap.seed(1)
  local model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
  local opt = optim.AdamW(model:parameters(), { lr = 0.01 })
  local update = train.step(opt, function(x) return (model(x) - 1):square():mean() end)
  local during, events = options.during or function() end, {}
  options.during, options.model, options.steps = nil, model, options.steps or 12
  options.state = { model = model, optimizer = opt }
  function options.step(n)
    during(n, model)
    return update(2, function() return neap.randn(8, 4) end)
  end
  function options.on_event(event) events[#events + 1] = event.kind .. event.step end
  return train.loop(options), model, table.concat(events, " ")
end

describe("train.loop", function()
  local folder, path

  before_each(function()
    folder = files.make_folder()
    path = folder .. "run.safetensors"
  end)
  after_each(function() files.remove_folder(folder) end)

  it("validates and saves when they are due, and tells of each in order", function()
    local modes = {}
    local outcome, model, events = job {
      steps = 4,
      checkpoint = path,
      save_steps = 3,
      validate_steps = 2,
      validate_first = true,
      during = function(_, model) modes[#modes + 1] = model.training end,
      validate = function() return { loss = ({ 3, [3] = 1, [5] = 2 })[#modes + 1] } end,
    }
    assert.equal(
      "start0 validation0 step1 step2 validation2 step3 save3 step4 validation4 save4",
      events
    )
    assert.same({ step = 4, validation = { loss = 2 }, best = 1 }, outcome)
    assert.same({ true, true, true, true }, modes)
    assert.is_false(model.training)
  end)

  for name, signal in pairs { SIGINT = 2, SIGTERM = 15 } do
    it("saves on " .. name .. ", and resumes to the same bits", function()
      job { checkpoint = folder .. "whole" }
      local outcome =
        job { checkpoint = path, during = function(n) return n == 5 and ffi.C.raise(signal) end }
      assert.same({ 5, signal }, { outcome.step, outcome.signal })
      local resumed, _, events = job { checkpoint = path }
      assert.matches("^start5 step6", events)
      assert.is_nil(resumed.signal)
      assert.is_true(files.read(path) == files.read(folder .. "whole"))
    end)
  end

  it("saves on a timer", function()
    local _, _, events = job { steps = 3, checkpoint = path, save_seconds = 0 }
    assert.equal("start0 step1 save1 step2 save2 step3 save3", events)
  end)

  it("keeps the last checkpoint of a run that diverges", function()
    local function spoil(n, model) return n == 4 and model[1].weight:detach():fill_(0 / 0) end
    assert.error_matches(
      function() job { checkpoint = path, save_steps = 2, during = spoil } end,
      "is NaN at step 4, so the checkpoint of step 2 is kept"
    )
    assert.equal(2, neap.checkpoint.load(path).step)
  end)

  it("refuses other settings, and a path that it cannot write, before any step", function()
    job { checkpoint = path, settings = { width = 8 } }
    local function never() error "stepped" end
    assert.error_matches(
      function() job { checkpoint = path, settings = { width = 9 } } end,
      "width = 8, not 9"
    )
    assert.error_matches(
      function() job { checkpoint = folder .. "no/where", during = never } end,
      "No such file"
    )
    assert.error_matches(
      function() train.loop { steps = 1, step = never } end,
      "the option model is missing"
    )
  end)
end)

describe("train.step", function()
  it("gives for any count of parts what one pass over them all would", function()
    local x = neap.randn(12, 4)
    local function after(count)
      neap.seed(2)
      local model = nn.Linear(4, 3)
      local update = train.step(
        optim.SGD(model:parameters(), { lr = 0.1 }),
        function(rows) return model(rows):square():mean(), { size = rows:abs():mean() } end,
        { clip = 0.5 }
      )
      local metrics
      for _ = 1, 3 do
        metrics = update(count, function(i) return (select(i, x:chunk(count, 1))) end)
      end
      return neap.cat {
        model.weight:flatten(),
        neap.stack { metrics.loss, metrics.size, metrics.gradient_norm },
      }
    end
    local whole = after(1)
    assert.near(x:abs():mean():item(), whole:item(-2), 1e-6)
    for _, count in ipairs { 2, 3, 4 } do
      assert.is_true(after(count):allclose(whole, { atol = 1e-6 }))
    end
  end)
end)

describe("train.optimizers", function()
  it("gives the hidden matrices to Muon, and every other trained weight to AdamW", function()
    local model = neap.models.Qwen3 { vocab = 16, layers = 2, width = 8, heads = 2, tied = false }
    model.norm.weight.requires_grad = false
    local owners = {}
    for i, opt in ipairs(train.optimizers(model)) do
      for _, weight in ipairs(opt.groups[1].params) do
        owners[weight] = i
      end
    end
    for _, entry in ipairs(model:named_parameters()) do
      local is_hidden = entry[1]:find "^blocks" and entry[2].ndim == 2
      assert.equal(
        is_hidden and 1 or entry[1] ~= "norm.weight" and 2 or nil,
        owners[entry[2]],
        entry[1]
      )
    end
  end)
end)

describe("train.recipe", function()
  it("counts the parameters of the model that it describes", function()
    local recipe, count = train.recipe { tokens = 1e6, depth = 3 }, 0
    for _, weight in ipairs(neap.models.Qwen3(recipe.config):parameters()) do
      count = count + (weight.ndim == 2 and weight:numel() or 0)
    end
    assert.equal(count, recipe.parameters)
  end)

  it("grows with the data, and keeps what it is given", function()
    local small, large = train.recipe { tokens = 1e5 }, train.recipe { tokens = 1e9 }
    assert.same({ 2, 4 }, { small.depth, large.depth })
    assert.is_true(
      small.vocab < large.vocab and small.steps * small.batch < large.steps * large.batch
    )
    local given = train.recipe { tokens = 1e9, vocab = 300, context = 7, batch = 5, steps = 3 }
    assert.same({ 300, 7, 5, 3 }, { given.vocab, given.context, given.batch, given.steps })
  end)
end)
