-- Fine-tunes a published model, in full or with LoRA, and saves a folder that Transformers loads.
-- The data is a text, or a .jsonl file of {"prompt": ..., "completion": ...}, where only the
-- completions are learnt.
local here = arg[0]:gsub("[^/]*$", "", 1)
local chat, flags = dofile(here .. "chat.lua"), dofile(here .. "flags.lua")
local lora = dofile(here .. "lora.lua")
local neap = require "neap"

local optim = neap.optim

local IGNORED, VALIDATION_BATCHES = -100, 8

local args = flags.read(
  "--model NAME --data FILE --out FOLDER [--lora N] [--steps N] [--batch N] [--context N] "
    .. "[--lr X] [--format auto|plain] [--seed N] [--device NAME]"
)
for _, name in ipairs { "lora", "steps", "batch", "context" } do
  if args[name] == 0 then flags.quit("--%s must be at least 1", name) end
end
local device = args.device or neap.best_device()
local steps, batch = args.steps or 100, args.batch or (device == "cpu" and 2 or 16)
local precision = device == "cpu" and "float32" or "bfloat16"
neap.seed(args.seed or 1)

---Quits now, rather than after the training, if the result could not be saved or would replace one.
---@param out string
local function check_destination(out)
  if io.open(out .. "/config.json") then flags.quit("%s already holds a model", out) end
  local is_folder = io.open(out .. "/.")
  if not is_folder and io.open(out) then flags.quit("%s is a file, not a folder", out) end
  local path = (is_folder and out .. "/" or out:gsub("/+$", "")) .. ".neap-probe"
  local probe, cause = io.open(path, "a")
  if not probe then
    return flags.quit("cannot write %s: %s", out, tostring(cause):match "[^:]*$":sub(2))
  end
  probe:close()
  os.remove(path)
end

check_destination(args.out)
local has_prompts = args.data:lower():find "%.jsonl$"
local data = flags.try(has_prompts and neap.data.read_jsonl or neap.data.read_text, args.data)
local tok = flags.try(neap.tokenizer.load, args.model)
local model = flags.try(neap.models.load, args.model, { device = device })
local context = args.context or math.min(has_prompts and 1024 or 256, model.config.context)
if context > model.config.context then
  flags.quit("--context is more than the model's %d", model.config.context)
end

---Cuts a text into windows that do not overlap.
---@param text string
---@return Tensor inputs [N, T]
---@return Tensor targets [N, T]
local function text_rows(text)
  local ids = tok:encode(text)
  if #ids <= 2 * context then
    flags.quit(
      "%s has %d tokens; it needs over twice --context, which is %d",
      args.data,
      #ids,
      context
    )
  end
  local count = math.floor((#ids - 1) / context) * context
  return ids:narrow(1, 1, count):view(-1, context), ids:narrow(1, 2, count):view(-1, context)
end

---One row for each record, padded to the longest. Prompts and padding have no targets.
---@param records table[]
---@return Tensor inputs [N, T]
---@return Tensor targets [N, T]
local function prompt_rows(records)
  if #records < 2 then flags.quit("%s needs at least two records", args.data) end
  local format, ending = chat.format(model, tok)
  format = args.format ~= "plain" and format or nil
  tok.chat_template = chat.template(tok, format, ending) -- it is saved with the model
  local inputs, targets, longest = {}, {}, 0
  for i, record in ipairs(records) do
    if type(record.prompt) ~= "string" or type(record.completion) ~= "string" then
      flags.quit("%s: record %d needs a prompt and a completion, both strings", args.data, i)
    end
    local prompt = chat.prompt(tok, record.prompt, format)
    local completion = tok:encode(record.completion, { split_special_tokens = true })
    completion = ending and completion:pad(1, 0, 1, { value = ending }) or completion
    local length = #prompt + #completion - 1
    if #prompt == 0 or #completion == 0 then
      flags.quit("%s: record %d has an empty prompt or completion", args.data, i)
    elseif length > context then
      flags.quit("%s: record %d has %d tokens, and --context is %d", args.data, i, length, context)
    end
    inputs[i] = neap.cat({ prompt, completion }):narrow(1, 1, length)
    targets[i] = completion:pad(1, #prompt - 1, 0, { value = IGNORED })
    longest = math.max(longest, length)
  end
  local shape, int64 = { #records, longest }, { dtype = "int64" }
  local all_inputs, all_targets = neap.ones(shape, int64), neap.full(shape, IGNORED, int64)
  for i, ids in ipairs(inputs) do
    all_inputs[{ i, { 1, #ids } }], all_targets[{ i, { 1, #ids } }] = ids, targets[i]
  end
  return all_inputs, all_targets
end

-- The last rows validate: a tenth of them, or fewer if there are many.
local inputs, targets = (has_prompts and prompt_rows or text_rows)(data)
local held = math.max(1, math.min(math.floor(#inputs / 10), VALIDATION_BATCHES * batch))
local training = { inputs[{ { 1, -held - 1 } }], targets[{ { 1, -held - 1 } }] }
local validation = { inputs[{ { -held, -1 } }], targets[{ { -held, -1 } }] }
batch = math.min(batch, #inputs - held)

if args.lora then lora.attach(model, args.lora) end
local parameters, size = {}, 0
for _, parameter in ipairs(model:parameters()) do
  if parameter.requires_grad then
    parameters[#parameters + 1], size = parameter, size + parameter:numel()
  end
end
local peak = args.lr or (args.lora and 1e-3 or 5e-5)
local opt = optim.AdamW(parameters, { weight_decay = 0 })
local rate =
  optim.cosine_schedule(peak, steps, { warmup = math.floor(steps / 10), final = peak / 10 })

local train_step = neap.compile(function(ids, wanted)
  local loss = neap.cross_entropy(neap.autocast(precision, model, ids), wanted)
  opt:zero_grad()
  loss:backward()
  optim.clip_grad_norm(parameters, 1)
  opt:step()
  return loss
end)

---@return number loss for each target of the validation rows, in float32
local function validation_loss()
  local total = 0
  for ids, wanted in neap.data.batches(validation, batch, { shuffle = false }) do
    local loss = neap.cross_entropy(model(ids:to(device)), wanted:to(device), { reduction = "sum" })
    total = total + loss:item()
  end
  return total / validation[2]:ne(IGNORED):sum():item()
end

print(
  ("training %.2fM parameters on %d rows of %d tokens, on %s"):format(
    size / 1e6,
    #inputs - held,
    inputs:size(2),
    neap.device_name(device)
  )
)
print(("validation loss before: %.5f"):format(neap.no_grad(validation_loss)))

model:train()
local bar, step = neap.progress(steps), 0
while step < steps do
  for ids, wanted in neap.data.batches(training, batch, { drop_last = true }) do
    step = step + 1
    opt.lr = rate(step)
    local loss = train_step(ids:to(device), wanted:to(device))
    bar:update(step, function() return ("loss %.4f"):format(loss:item()), loss:item() end)
    if step == steps then break end
  end
end
model:eval()
opt:zero_grad()

if args.lora then lora.merge(model) end
local after = neap.no_grad(validation_loss)
if after ~= after then flags.quit "the loss is NaN, so nothing was saved; try a lower --lr" end
print(("validation loss after: %.5f"):format(after))
flags.try(neap.models.save, args.out, model, { tokenizer = tok })
print("saved " .. args.out)
