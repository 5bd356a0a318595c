-- Trains a character-level GPT-2 on one text, by nanoGPT's recipes for Tiny Shakespeare.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local checkpoint = require "neap.io.checkpoint"
local data = require "neap.data"
local distributed = require "neap.distributed"
local machine = require "neap.train.machine"
local models = require "neap.models"
local neap = require "neap.ops"
local optim = require "neap.optim"
local sharding = require "neap.train.sharding"
local tokenizers = require "neap.tokenizer"
local train = require "neap.train"

-- stylua: ignore
local RECIPES = {
  gpu = { layers = 6, heads = 6, width = 384, batch = 64, context = 256, dropout = 0.2, steps = 5000 },
  cpu = { layers = 4, heads = 4, width = 128, batch = 12, context = 64, dropout = 0, steps = 2000 },
}

local characters = {}

---@param recipe table<string, number>
---@param vocab integer
---@param device string
---@return Module
local function new_model(recipe, vocab, device)
  return models.GPT2 {
    vocab = vocab,
    context = recipe.context,
    layers = recipe.layers,
    heads = recipe.heads,
    width = recipe.width,
    dropout = recipe.dropout,
    bias = false,
    device = device,
  }
end

---@param model Module
---@return Optimizer
local function new_optimizer(model)
  local matrices, gains = {}, {}
  for _, parameter in ipairs(model:parameters()) do
    table.insert(parameter.ndim > 1 and matrices or gains, parameter)
  end
  return optim.AdamW(
    { { params = matrices, weight_decay = 0.1 }, { params = gains, weight_decay = 0 } },
    { betas = { 0.9, 0.99 } }
  )
end

---The mean loss over every character of a text, in windows that do not overlap.
---@param loss_of fun(ids: Tensor, targets: Tensor): Tensor
---@param tokens Tensor
---@param context integer
---@return number
local function mean_loss(loss_of, tokens, context)
  local total, done, count, turn, ranks = 0, 0, #tokens - 1, 0, distributed.batch_group()
  while done < count do
    local length = math.min(context, count - done)
    local n = math.min(64, math.floor((count - done) / length)) * length
    local ids, targets = tokens:narrow(1, done + 1, n), tokens:narrow(1, done + 2, n)
    if turn % ranks.size + 1 == ranks.rank then
      total = total + n * loss_of(ids:view(-1, length), targets:view(-1, length)):item()
    end
    done, turn = done + n, turn + 1
  end
  if turn % ranks.size > 0 and turn % ranks.size < ranks.rank then -- sharded ranks must all make as many passes
    loss_of(tokens:narrow(1, 1, 1):view(1, 1), tokens:narrow(1, 2, 1):view(1, 1))
  end
  return distributed.all_reduce(neap.tensor(total, { dtype = "float64" }), { group = ranks }):item()
    / count
end

---The loop's step and validation. The first nine tenths of the text train, and the last validates.
---@param model Module
---@param opt Optimizer
---@param tokens Tensor
---@param recipe table<string, number>
---@param steps integer
---@param precision string
---@return fun(step: integer): table
---@return fun(): neap.Metrics
local function work(model, opt, tokens, recipe, steps, precision)
  local cut, device = math.floor(0.9 * #tokens), model.config.device
  local training, validation = tokens:split { cut, #tokens - cut }
  local rate = optim.cosine_schedule(1e-3, steps, { warmup = 100, final = 1e-4 })
  local function loss_of(ids, targets)
    return neap.cross_entropy(neap.autocast(precision, model, ids:to(device)), targets:to(device))
  end
  local update = train.step(opt, function(ids, targets, weight)
    local loss = loss_of(ids, targets)
    return weight == 1 and loss or loss * weight
  end)
  local function batch()
    local ids, targets = data.windows(training, recipe.batch, recipe.context)
    return distributed.split(ids, targets, { uneven = true })
  end
  return function(step)
    opt.lr = rate(step)
    return { loss = update(1, batch).loss, lr = opt.lr, tokens = recipe.batch * recipe.context }
  end, function() return { loss = mean_loss(loss_of, validation, recipe.context) } end
end

---@param options { text: string, out: string?, log: string?, recipe: string?, steps: integer?, seed: integer?, device: string?, precision: string?, shard: boolean?, shard_weights: boolean?, tensor_parallel: integer?, replicas: integer?, on_event: function }
---@return neap.Outcome
---@return Module
---@return Tokenizer
---@return Tensor first the text's first id
function characters.train(options)
  local device = machine.device(options.device or options.recipe == "cpu" and "cpu" or nil)
  local recipe, seed =
    RECIPES[options.recipe or (device == "cpu" and "cpu" or "gpu")], options.seed or 1
  local usual = capabilities(device).has_host_memory and "float32" or "bfloat16"
  local precision = machine.precision(device, options.precision or usual)
  neap.seed(seed)
  local text = data.read_text(options.text)
  local tokenizer = tokenizers.characters(text)
  local tokens, least = tokenizer:encode(text), 10 * (recipe.context + 1)
  if #tokens < least then
    local message = "%s is too short: it has %d characters, and this recipe needs %d"
    check.fail("train", message, options.text, #tokens, least)
  end
  local model = sharding.make(options, new_model, recipe, tokenizer.size, device)
  local opt = new_optimizer(model)
  distributed.parallel(model, opt, (sharding.read(options)))
  local steps = options.steps or options.out and checkpoint.peek(options.out).steps or recipe.steps
  local step, validate = work(model, opt, tokens, recipe, steps, precision)
  local summary = ("%d characters of %d kinds"):format(#tokens, tokenizer.size)
  -- The step stands for the schedule, and the random state for the place in the data.
  local checksum = (tokens * neap.arange(1, #tokens)):sum():item()
  local outcome = train.loop {
    model = model,
    steps = steps,
    step = step,
    validate = validate,
    validate_steps = 250,
    checkpoint = options.out,
    save_steps = 250,
    state = { model = model, optimizer = opt },
    settings = { recipe = recipe, seed = seed, text_checksum = checksum },
    notes = { characters = tokenizer:decode(neap.arange(1, tokenizer.size)) },
    log = options.log,
    summary = machine.describe(model, summary, device),
    on_event = options.on_event,
  }
  return outcome, model, tokenizer, tokens:narrow(1, 1, 1)
end

---The model and tokenizer in one of this job's checkpoints.
---@param path string
---@param device string
---@return Module
---@return Tokenizer
function characters.load(path, device)
  local saved = checkpoint.load(path, "cpu")
  local alphabet = type(saved.notes) == "table" and saved.notes.characters
  if type(saved.settings) ~= "table" or type(saved.settings.recipe) ~= "table" then
    check.fail("load", "%s is not from neap train --text; give the model's folder", path)
  elseif type(alphabet) ~= "string" then
    check.fail(
      "load",
      "%s lacks its characters; run its neap train command again to add them",
      path
    )
  end
  local tokenizer = tokenizers.characters(alphabet --[[@as string]])
  local model = new_model(saved.settings.recipe, tokenizer.size, device)
  model:load_state_dict(saved.model)
  model:eval()
  return model, tokenizer
end

---Writes past the model's short context, a quarter of it at a time.
---@param model Module
---@param prompt Tensor
---@param count integer
---@param sampling table<string, any> options of `generate`
---@return Tensor ids that are new
function characters.continue(model, prompt, count, sampling)
  local ids, options, stride = prompt:totable(), {}, model.config.context / 4
  for name, value in pairs(sampling) do
    options[name] = value
  end
  for done = 0, count - 1, stride do
    local window = { unpack(ids, math.max(#ids - 3 * stride + 1, 1)) }
    options.max_tokens = math.min(stride, count - done)
    for _, id in ipairs(model:generate(window, options):totable()) do
      ids[#ids + 1] = id
    end
  end
  return neap.tensor(ids, { dtype = "int64" }):narrow(1, #prompt + 1, count)
end

return characters
