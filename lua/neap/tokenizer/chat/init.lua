-- A conversation as text and as ids, by a tokenizer's chat template.
local added = require "neap.tokenizer.added"
local budget = require "neap.tokenizer.jinja.budget"
local check = require "neap.base.check"
local inputs = require "neap.tokenizer.chat.inputs"
local jinja = require "neap.tokenizer.jinja"
local neap = require "neap.ops"
local replies = require "neap.tokenizer.chat.replies"
local text = require "neap.tokenizer.jinja.text"
local tokens = require "neap.tokenizer.chat.tokens"

local chat = {}

---@class neap.ChatTemplate
---@field source string
---@field tree neap.JinjaNode
---@field form neap.TurnForm? as it is with no tools and no variables

---The one that each tokenizer used last.
---@type table<neap.Loaded, neap.ChatTemplate>
local template_of = setmetatable({}, { __mode = "k" })

---@param what string to put before its message
---@param fn function which raises bare messages
---@param ... any
---@return any
local function attempt(what, fn, ...)
  local ok, result = pcall(fn, ...)
  if not ok then check.fail("chat", "%s%s", what, result) end
  return result
end

---@param loaded neap.Loaded
---@param default any the tokenizer's chat_template
---@param options table
---@return neap.ChatTemplate
local function choose(loaded, default, options)
  local named = default == loaded.settings.chat_template and loaded.settings.templates or {}
  ---@type any
  local source = named[options.chat_template or options.tools and "tool_use"]
    or options.chat_template
    or default
  if source == nil then
    local names = next(named) and "; its named ones are " .. check.key_list(named) or ""
    check.fail("chat", "the tokenizer has no chat template: set tok.chat_template%s", names)
  elseif not check.argument("chat", "chat_template", "string", source):find "{[{%%]" then
    check.fail("chat", "%s is not a template, nor the name of one", check.describe(source))
  end
  if not template_of[loaded] or template_of[loaded].source ~= source then
    template_of[loaded] =
      { source = source, tree = attempt("the template: ", jinja.compile, source) }
  end
  return template_of[loaded]
end

---Raises a bare message if it cannot.
---@param loaded neap.Loaded
---@param template neap.ChatTemplate
---@param messages table[]
---@param options table
---@param is_marked boolean
---@return neap.Str
local function render(loaded, template, messages, options, is_marked)
  budget.reset()
  local variables = inputs.read(messages, options, loaded.settings.config, is_marked)
  local observer = options.replies and replies.observer(template.tree) or nil
  local ok, result = pcall(jinja.render, template.tree, variables, observer)
  return ok and result or budget.fail("the template: %s", result)
end

---@param loaded neap.Loaded
---@param template neap.ChatTemplate
---@param messages table[]
---@param options table
---@return neap.Rendered
local function render_marked(loaded, template, messages, options)
  local output = render(loaded, template, messages, options, true)
  return tokens.scan(loaded, text.bytes(output), text.marks(output))
end

---@param loaded neap.Loaded
---@param template neap.ChatTemplate
---@param rendered neap.Rendered
---@param messages table[]
---@param options table
---@return neap.Span[]
local function find_replies(loaded, template, rendered, messages, options)
  if template.tree.has_generation then return replies.tagged(rendered) end
  local is_plain = not options.tools and not options.variables
  local form = is_plain and template.form
    or replies.learn(function(sample, prompts)
      local changed = setmetatable({ add_generation_prompt = prompts }, { __index = options })
      return render_marked(loaded, template, sample, changed)
    end)
  if is_plain then template.form = form end
  return replies.find(rendered, messages, form, added.content(loaded.settings.config.eos_token))
end

---@param loaded neap.Loaded
---@param default any the tokenizer's chat_template
---@param messages table[]
---@param options table
---@return string
function chat.render(loaded, default, messages, options)
  local template = choose(loaded, default, options)
  return text.bytes(attempt("", render, loaded, template, messages, options, false))
end

---@param loaded neap.Loaded
---@param default any the tokenizer's chat_template
---@param messages table[]
---@param options table
---@return Tensor ids
---@return Tensor? is_reply
function chat.chat(loaded, default, messages, options)
  local template, protects = choose(loaded, default, options), options.split_special_tokens
  local rendered = attempt("", render_marked, loaded, template, messages, options)
  local ids = tokens.encode(loaded, rendered, protects)
  if not options.replies then return neap.tensor(ids, { dtype = "int64" }) end
  local spans = attempt("", find_replies, loaded, template, rendered, messages, options)
  local mask = tokens.mask(loaded, rendered, protects, ids, spans)
  return neap.tensor(ids, { dtype = "int64" }), neap.tensor(mask, { dtype = "bool" })
end

return chat
