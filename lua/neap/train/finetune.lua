-- Tunes a language model, in full or with LoRA: on texts and replies, on preferences, or for a reward.
local Dataset = require "neap.train.tuning.dataset"
local Packer = require "neap.train.tuning.packing"
local Speech = require "neap.train.tuning.speech"
local capabilities = require "neap.base.capabilities"
local changes = require "neap.models.lora.changes"
local check = require "neap.base.check"
local core = require "neap.core"
local distributed = require "neap.distributed"
local folder = require "neap.models.folder"
local hub = require "neap.io.hub"
local lora = require "neap.models.lora"
local machine = require "neap.train.machine"
local models = require "neap.models"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local objectives = require "neap.train.tuning.objectives"
local optim = require "neap.optim"
local read_options = require "neap.train.tuning.options"
local scope = require "neap.base.scope"
local sharding = require "neap.train.sharding"
local sites = require "neap.models.lora.sites"
local steps = require "neap.train.tuning.steps"
local tasks = require "neap.models.tasks"
local tokenizers = require "neap.tokenizer"
local train = require "neap.train"
local workspace = require "neap.train.workspace"

-- The defaults of each kind of machine: the longest row, a text's windows, and a drawn reply.
local DEFAULTS = {
  cpu = { context = 2048, window = 256, reply_tokens = 64 },
  gpu = { context = 4096, window = 1024, reply_tokens = 256 },
}
local GROUP = 8
local LEAST_STEPS, MOST_EPOCHS = 100, 3 -- by default, little data is repeated to fill the steps

---@class neap.Tuning
---@field options table<string, any> see `train.finetune`
---@field say fun(text: string)
---@field records fun(): table?, string?
---@field objective neap.Objective
---@field device string
---@field kind "cpu"|"gpu"
---@field precision string
---@field model Module
---@field has_lora boolean
---@field checksum integer? of the weights that the run needs and its checkpoint lacks
---@field reference Module? which is `model` itself if that has LoRA to switch off
---@field speech neap.Speech
---@field context integer the most inputs in a sequence
---@field window integer those in a piece of a text
---@field beta number?
---@field group integer? replies that are drawn for each prompt
---@field reply_tokens integer? the most that each has
---@field dataset neap.Dataset
---@field packer neap.Packer
local Tuning = {}
Tuning.__index = Tuning

---@param is_frozen boolean so that half precision serves as well under `autocast`
---@return Module
function Tuning:load(is_frozen)
  local dtype = is_frozen and self.precision ~= "float32" and "bfloat16" or "float32"
  local stays_quantized = is_frozen and hub.is_gguf(self.options.model)
  return sharding.make(
    self.options,
    models.load,
    self.options.model,
    { device = self.device, dtype = not stays_quantized and dtype or nil }
  )
end

---Of the first row of each parameter, rounded so that it is the same in any precision.
---@param model Module
---@return integer
local function checksum_of(model)
  local crc = 0
  for _, parameter in ipairs(model:parameters()) do
    local row = parameter.ndim > 1 and parameter:detach()[1] or parameter:detach()
    crc = core.crc32(table.concat(row:to("bfloat16"):reshape(-1):totable(), " "), crc)
  end
  return crc
end

---Finds the model, and what the objective compares it with.
function Tuning:open_models()
  local options, is_named = self.options, type(self.options.model) == "string"
  tasks.check("finetune", options.model, "text-generation")
  local tok = options.tokenizer or tokenizers.load(options.model)
  self.model = is_named and self:load(options.lora and not options.merge) or options.model
  self.speech = Speech.new(self.model, tok, options.format)
  self.has_lora = options.lora ~= nil or sites.of(self.model, "LoRA")[1] ~= nil
  local has_reference = (self.beta or 0) > 0
  if is_named and (self.has_lora or has_reference) and not hub.is_gguf(options.model) then
    self.checksum = scope(checksum_of, self.model)
  end
  if not has_reference then return end
  self.reference = options.reference or self.has_lora and self.model or is_named and self:load(true)
  if not self.reference then
    local message = "%s on a module needs lora, or a copy of it as the reference"
    check.fail("finetune", message, self.objective.title)
  end
end

function Tuning:set_lengths()
  local options, defaults = self.options, DEFAULTS[self.kind]
  local limit = self.model.config.context or math.huge
  if (options.context or 0) > limit then
    check.fail("finetune", "the context is %.14g, more than the model's %d", options.context, limit)
  end
  self.context = options.context or math.min(defaults.context, limit)
  self.window = options.context or math.min(defaults.window, limit)
  if not options.reward then return end
  self.group = options.group or GROUP
  self.reply_tokens = options.max_tokens
    or math.min(defaults.reply_tokens, math.ceil(self.context / 2))
end

---@return Module that holds the parameters to train, which are all that a checkpoint needs
---@return integer count of the elements of all parameters
function Tuning:choose_parameters()
  local options, trained, total = self.options, module.class "Trained"(), 0
  if options.lora then
    local alpha, dropout, targets = options.lora_alpha, options.lora_dropout, options.lora_targets
    lora.attach(
      self.model,
      { rank = options.lora, alpha = alpha, dropout = dropout, targets = targets }
    )
  end
  for _, entry in ipairs(self.model:named_parameters()) do
    trained[entry[1]], total = entry[2].requires_grad and entry[2] or nil, total + entry[2]:numel()
  end
  return trained, total
end

---Sizes the passes for the machine.
---@param parameters integer
function Tuning:plan_passes(parameters)
  local options, config = self.options, self.model.config
  local held = parameters
    * (self.has_lora and 0.2 or self.reference and 1.2 or 1)
    * sharding.share(options)
  local capacity = machine.tokens_a_pass(self.device, self.precision, config, held)
  local count = self.dataset.batch * (self.group or 1)
  self.packer =
    Packer.new(self.dataset.longest, count, options.pass_tokens or capacity, self.device)
end

---@return integer
function Tuning:count_steps()
  local options, epoch = self.options, self.dataset.count / self.dataset.batch
  local default = math.max(epoch, math.min(MOST_EPOCHS * epoch, LEAST_STEPS))
  return options.steps
    or math.max(math.ceil(options.epochs and options.epochs * epoch or default), 1)
end

---@param out string
---@return function that writes the result there
function Tuning:saver(out)
  local options, model = self.options, self.model
  local with = { tokenizer = self.speech.tok }
  local function save_whole() models.save(out, model, with) end
  if not self.has_lora then return save_whole end
  if not options.merge and folder.source_of(model) then
    return function() lora.save(out, model, with) end
  elseif not options.merge then
    self.say "the result is saved whole, since an adapter could not name this model as its base"
  end
  return function() changes.as_merged(model, save_whole) end
end

---@param lr number
---@return table<string, any> what a resumed run must have in common with this one
function Tuning:settings(lr)
  local options, dataset = self.options, self.dataset
  local targets = { unpack(options.lora_targets or {}) }
  table.sort(targets)
  return {
    objective = self.objective.title,
    model = type(options.model) == "string" and folder.full_name(options.model) or nil,
    model_weights = self.checksum,
    encoded_data = dataset.store.fingerprint,
    rows = dataset.count,
    batch = dataset.batch,
    lr = lr,
    seed = options.seed,
    shuffle = options.shuffle,
    lora = options.lora,
    lora_alpha = options.lora_alpha,
    lora_dropout = options.lora_dropout,
    lora_targets = targets[1] and table.concat(targets, ","),
    merge = options.merge,
    beta = self.beta,
    group = self.group,
    max_tokens = self.reply_tokens,
  }
end

---@param count integer of steps
---@return string
function Tuning:summary(count)
  local dataset = self.dataset
  local held = #dataset.store.lengths - dataset.count
  local text = ("%s%s, %d steps of %d rows from %d, %s, in %s"):format(
    self.objective.title,
    self.has_lora and " with LoRA" or "",
    count,
    dataset.batch,
    dataset.count,
    held > 0 and held .. " more held out" or "validating on training rows",
    self.precision
  )
  return machine.describe(self.model, text, self.device)
end

---@param options table<string, any>
---@return neap.Tuning
local function new_tuning(options)
  local first, records = Dataset.open(options) -- a wrong path downloads no model
  local is_pair = first and not options.column and (first.chosen or first.rejected)
  local objective = objectives[options.reward and "grpo" or is_pair and "dpo" or "supervised"]
  if options.beta and not objective.beta then
    check.fail("finetune", "beta goes with preference pairs or a reward")
  elseif options.beta == 0 and not options.reward then
    check.fail("finetune", "DPO's beta must be above 0")
  end
  local is_named = type(options.model) == "string"
  local device = is_named and machine.device(options.device) or options.model:parameters()[1].device
  return setmetatable({
    options = options,
    records = records,
    objective = objective,
    beta = options.beta or objective.beta,
    device = device,
    kind = capabilities(device).has_host_memory and "cpu" or "gpu",
    precision = machine.precision(device, options.precision),
    say = function(text)
      if distributed.rank() > 1 or not options.on_event then return end
      options.on_event { kind = "note", text = text }
    end,
  }, Tuning)
end

---@param places neap.Workspace|{}
---@return neap.Outcome
---@return Module
---@return BPE
function Tuning:run(places)
  local options, saved = self.options, (places.saved or {}).settings
  if type(saved) == "table" and not saved.objective then
    check.fail("finetune", "%s holds a checkpoint of another kind of job", options.out)
  end
  self:open_models()
  self:set_lengths()
  self.dataset = Dataset.read(self, places.corpus)
  local batch = options.batch or self.objective.batches[self.kind]
  self.dataset:split(options, batch, options.reward and 2 or 8)

  neap.seed(options.seed)
  local model, count, trained, parameters = self.model, self:count_steps(), self:choose_parameters()
  self:plan_passes(parameters)
  local lr = options.lr or self.objective.rates[self.has_lora and "lora" or "full"]
  local opt = optim.AdamW(trained:parameters(), { lr = lr, weight_decay = 0 })
  local division, is_sharded = sharding.read(options)
  distributed.parallel(is_sharded and model or trained, opt, division)
  if is_sharded and self.reference and self.reference ~= model then -- so that both round alike
    distributed.parallel(self.reference, optim.SGD(self.reference:parameters()), division)
  end
  local operations = parameters * ((self.has_lora and 4 or 6) + (self.reference and 2 or 0))
  local outcome = train.loop {
    model = model,
    steps = count,
    step = steps.stepper(self, opt, count),
    validate = function() return steps.validate(self) end,
    validate_first = true,
    validate_steps = options.validate_steps or machine.validate_steps(count),
    checkpoint = places.checkpoint,
    state = { parameters = trained, adamw = opt },
    settings = self:settings(lr),
    save_seconds = options.save_seconds,
    on_save = places.model and self:saver(places.model),
    log = options.log or places.logs,
    peak = not options.reward
        and distributed.size() * machine.peak(self.device, self.precision) / operations
      or nil,
    summary = self:summary(count),
    on_event = options.on_event,
  }
  self.dataset.store.stream:close()
  opt:zero_grad()
  if options.merge then lora.merge(model) end
  return outcome, model, self.speech.tok
end

---@param given table<string, any> see `train.finetune`
---@return neap.Outcome
---@return Module
---@return BPE
return function(given)
  local _, is_sharded = sharding.read(given)
  local options = read_options(given)
  if is_sharded and options.reward then
    check.fail(
      "finetune",
      "a reward needs the whole model on each rank, which draws its own replies"
    )
  end
  local self = new_tuning(options)
  if not options.out then return self:run {} end
  return workspace(options.out, options.data, function(places) return self:run(places) end)
end
