-- What `embedder` and `classifier` share: finding the model, and calling it on a list of inputs.
local check = require "neap.base.check"
local core = require "neap.core"
local models = require "neap.models"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local tasks = require "neap.models.tasks"

local pipeline = {}

---@param name string of the function
---@param source string|Module
---@param wanted string see `tasks.check`
---@param options table see `models.embedder`
---@return Module
function pipeline.load(name, source, wanted, options)
  if type(source) ~= "string" then
    if not module.is_module(source) then
      check.fail(name, "the source must be a folder, a name on the hub, or a model")
    end
    for option in ("device dtype quantize revision"):gmatch "%S+" do
      if options[option] then check.fail(name, "%s is only for a model that it loads", option) end
    end
    tasks.check(name, source, wanted)
    return source
  end
  tasks.check(name, source, wanted, options.revision)
  local given = { device = options.device, dtype = options.dtype, revision = options.revision }
  local model = models.load(source, given)
  tasks.check(name, model, wanted)
  if options.quantize then require("neap.models.quantize").quantize(model, options.quantize) end
  return model
end

---@param name string of the function
---@param source string|Module
---@param options table
---@return BPE
function pipeline.tokenizer(name, source, options)
  if not options.tokenizer and type(source) == "string" then
    return require("neap.tokenizer").load(source, { revision = options.revision })
  elseif not require("neap.tokenizer.bpe").is_tokenizer(options.tokenizer) then
    check.fail(name, "give the model's tokenizer, from tokenizer.load")
  end
  return options.tokenizer
end

---Calls `fn(...)` with no dropout and no gradients, and frees all that it makes but its results.
---@param model Module
---@param fn function
---@param ... any
---@return any
function pipeline.infer(model, fn, ...)
  return (core.keep(core.mark(), (parts.evaluating(model:modules(), neap.no_grad, fn, ...))))
end

---@param name string of the function
---@param what string
---@param list table
---@return integer count
function pipeline.count(name, what, list)
  local count = 0
  for _ in pairs(list) do
    count = count + 1
    if list[count] == nil then check.fail(name, "%s must be a list with no gaps", what) end
  end
  return count
end

---Makes an object callable as `object(input, options)`.
---@generic T
---@param name string
---@param object T
---@param spec table<string, any> see `check.options`
---@param body fun(self: T, input: any, options: table): any
---@return T
function pipeline.callable(name, object, spec, body)
  local read = check.options(name, spec)
  local function call(self, input, options, surplus)
    if surplus ~= nil or type(options) == "string" then
      check.fail(name, "give several inputs as one list")
    end
    return core.keep(core.mark(), body(self, input, read(options)))
  end
  core.name_function(call, name)
  return setmetatable(object, { __call = call })
end

return pipeline
