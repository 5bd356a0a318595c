-- Refuses the options of `train.finetune` that do not go together.
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local module = require "neap.nn.module"

-- What each option is of no use without.
local NEEDS = {
  lora_alpha = "lora",
  lora_dropout = "lora",
  lora_targets = "lora",
  merge = "lora",
  group = "reward",
  max_tokens = "reward",
}
local MOST_REPLIES = 1024
local CHOICES = { format = " auto bare plain ", long_rows = " skip refuse " }

---@param format string
---@param ... any
local function refuse(format, ...) check.fail("finetune", format, ...) end

---@param value any
---@return boolean
local function is_language_model(value) return module.is_module(value) and value.log_probs ~= nil end

---@param options table<string, any>
---@return table<string, any>
return function(options)
  for _, name in ipairs(check.sorted_keys(NEEDS)) do
    if options[name] and not options[NEEDS[name]] then refuse("%s needs %s", name, NEEDS[name]) end
  end
  for name, words in pairs(CHOICES) do
    if not (options[name]:find "^%a+$" and words:find(" " .. options[name] .. " ")) then
      refuse(
        "%s is %s; it must be one of:%s",
        name,
        check.describe(options[name]),
        words:sub(1, -2)
      )
    end
  end
  if options.steps and options.epochs then refuse "give steps or epochs, not both" end
  if options.epochs == 0 then refuse "epochs must be above 0" end
  if options.group and (options.group < 2 or options.group > MOST_REPLIES) then
    refuse("the group is %.14g; it must be from 2 to %d", options.group, MOST_REPLIES)
  end
  if options.tokenizer and not bpe.is_tokenizer(options.tokenizer) then
    refuse "the tokenizer must come from tokenizer.load or tokenizer.train"
  end
  local reference = options.reference
  if reference and (not is_language_model(reference) or reference == options.model) then
    refuse "the reference must be another of the models in neap.models"
  end
  if type(options.model) == "string" then return options end
  if not is_language_model(options.model) then
    refuse "the model must be a name, or one of those in neap.models"
  end
  if not options.tokenizer then refuse "a model that is given as a module needs its tokenizer" end
  if options.device then refuse "a model that is given as a module stays on its own device" end
  return options
end
