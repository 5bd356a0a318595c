-- Reads lines from a terminal through libedit, with history and completion.
local ffi = require "ffi"
local system = require "neap.base.system"

ffi.cdef [[
  typedef struct { const char *buffer, *cursor, *last; } neap_LineInfo;
  extern void *neap_stdin __asm__("stdin"), *neap_stdout __asm__("stdout"),
    *neap_stderr __asm__("stderr");
  void *el_init(const char *program, void *in, void *out, void *err);
  int el_set(void *editor, int setting, ...);
  int el_source(void *editor, const char *path);
  const char *el_gets(void *editor, int *count);
  const neap_LineInfo *el_line(void *editor);
  int el_insertstr(void *editor, const char *text);
  void *history_init(void);
  int history(void *history, void *event, int action, ...);
]]

-- From histedit.h.
local PROMPT, EDITOR, SIGNAL, BIND, ADD_FUNCTION, HISTORY = 0, 2, 3, 4, 9, 10
local PREPARE_TERMINAL = 16
local SET_SIZE, ENTER, SET_UNIQUE = 1, 10, 20
local REFRESH, REDISPLAY, BEEP = 4, 8, 9

local HISTORY_LINES, HISTORY_BYTES = 1000, 2 ^ 16
local KEYS = {
  ["^I"] = "complete",
  ["^R"] = "em-inc-search-prev",
  ["^W"] = "ed-delete-prev-word",
  ["\\e[1~"] = "ed-move-to-beg",
  ["\\e[4~"] = "ed-move-to-end",
  ["\\e[3~"] = "ed-delete-next-char",
  ["\\e[1;5C"] = "em-next-word",
  ["\\e[1;5D"] = "ed-prev-word",
}

---@param value integer
---@return ffi.cdata*
local function int(value) return ffi.new("int", value) end

---The lines of earlier runs, and a function that adds one. Adding appends, so that prompts which
---are open at once lose nothing.
---@param is_private boolean? whether there is no file
---@return fun(): string? lines
---@return fun(line: string) add
local function open_history(is_private)
  local home = os.getenv "HOME"
  local path = os.getenv "NEAP_HISTORY" or home and home .. "/.neap_history" or ""
  local is_new = not require("neap.core").exists(path)
  local file = not is_private and io.open(path, "a+")
  if not file then
    return (""):gmatch ".", function() end
  end
  if is_new then system.make_private(path) end
  local start = math.max((file:seek "end" or 0) - HISTORY_BYTES, 0)
  file:seek("set", start)
  local text = file:read(HISTORY_BYTES) or ""
  if start > 0 then text = text:gsub("^[^\n]*", "") end -- the first line is cut
  return text:gmatch "[^\n]+", function(line)
    file:write(line, "\n")
    file:flush()
  end
end

---@param words string[]
local function list(words)
  local width = 0
  for _, word in ipairs(words) do
    width = math.max(width, #word + 2)
  end
  local across = math.max(math.floor(system.columns() / width), 1)
  for i, word in ipairs(words) do
    io.write((i - 1) % across == 0 and "\n" or "", word, (" "):rep(width - #word))
  end
  io.write "\n"
  io.flush()
end

---Gives a function that reads a line, or nil at the end of input or on Ctrl-C.
---@param complete fun(text: string): string, string[] what to insert, and the choices
---@param is_private boolean? whether to leave the history file alone
---@return (fun(prompt: string): string?)? read nil if libedit is not installed
return function(complete, is_private)
  local found, edit = pcall(ffi.load, "libedit.so.2")
  if not found then
    found, edit = pcall(ffi.load, "libedit.so.0")
  end
  if not found then return nil end
  -- In the C locale, libedit drops whatever is not ASCII.
  if (os.setlocale("", "ctype") or "C") == "C" then os.setlocale("C.UTF-8", "ctype") end

  local editor = edit.el_init("neap", ffi.C.neap_stdin, ffi.C.neap_stdout, ffi.C.neap_stderr)
  local history, event, prompt = edit.history_init(), ffi.new "void *[2]", ""
  edit.history(history, event, SET_SIZE, int(HISTORY_LINES))
  edit.history(history, event, SET_UNIQUE, int(1))
  local earlier, remember = open_history(is_private)
  for line in earlier do
    edit.history(history, event, ENTER, line)
  end

  local function on_tab()
    local line = edit.el_line(editor)
    local ok, rest, words = pcall(complete, ffi.string(line.buffer, line.cursor - line.buffer))
    if ok and rest ~= "" then return edit.el_insertstr(editor, rest) == 0 and REFRESH or BEEP end
    if not ok or #words < 2 then return BEEP end
    list(words)
    return REDISPLAY
  end
  edit.el_set(editor, EDITOR, "emacs")
  edit.el_set(editor, SIGNAL, int(1))
  edit.el_set(editor, HISTORY, edit.history, history)
  edit.el_set(editor, PROMPT, ffi.cast("const char *(*)(void *)", function() return prompt end))
  local tab = ffi.cast("unsigned char (*)(void *, int)", on_tab)
  edit.el_set(editor, ADD_FUNCTION, "complete", "Complete a name", tab)
  for key, action in pairs(KEYS) do
    edit.el_set(editor, BIND, key, action, nil)
  end
  edit.el_source(editor, nil)

  local function read(text)
    prompt = text
    edit.el_set(editor, PREPARE_TERMINAL, int(1)) -- or a key that beats the prompt is echoed twice
    local bytes = edit.el_gets(editor, ffi.new "int[1]")
    if bytes == nil then return nil end
    local line = ffi.string(bytes):gsub("\n$", "")
    if line:find "%S" and edit.history(history, event, ENTER, line) > 0 then remember(line) end
    return line
  end
  jit.off(read) -- compiled code may not call back into Lua
  return read
end
