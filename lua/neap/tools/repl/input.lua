-- Reads lines from a terminal, with editing where that can be had.
local core = require "neap.core"

---@param complete fun(text: string): string, string[] see editor.lua
---@param is_private boolean? whether to leave the history file alone
---@return fun(prompt: string): string?
return function(complete, is_private)
  local edit = core.is_terminal(1) and require "neap.tools.repl.editor"(complete, is_private)
  if edit then return edit end
  if core.is_terminal(1) then print "For line editing, install libedit (Debian: libedit2)." end
  return function(prompt)
    io.stderr:write(prompt)
    return io.stdin:read "*l"
  end
end
