-- Runs the neap command on a pseudo-terminal, and types at it.
local ffi = require "ffi"
local neap = require "neap"

-- Busted loads this file again for each spec file, and a repeated declaration does no harm.
ffi.cdef [[
  int posix_openpt(int flags);
  int unlockpt(int descriptor);
  const char *ptsname(int descriptor);
  int poll(void *descriptors, unsigned long count, int milliseconds);
  long read(int descriptor, void *bytes, size_t count);
  long write(int descriptor, const void *bytes, size_t count);
  int close(int descriptor);
]]

local FLAGS = 2 + 0x100 + 0x80000 -- O_RDWR, O_NOCTTY and O_CLOEXEC
local PATIENCE = 30

local Terminal = {}
Terminal.__index = Terminal

function Terminal:type(keys) assert(ffi.C.write(self.master, keys, #keys) == #keys) end

-- Waits for this text, and returns what was shown since the last wait, up to its end.
function Terminal:await(text)
  local buffer, deadline = ffi.new "char[4096]", neap.clock() + PATIENCE
  while true do
    local _, last = self.shown:find(text, 1, true)
    if last then
      local part = self.shown:sub(1, last)
      self.shown = self.shown:sub(last + 1)
      return part
    end
    assert(neap.clock() < deadline, ("'%s' never appeared in: %s"):format(text, self.shown))
    if ffi.C.poll(ffi.new("int[2]", self.master, 1), 1, 100) > 0 then
      local count = math.max(tonumber(ffi.C.read(self.master, buffer, 4096)), 0)
      self.shown = self.shown .. ffi.string(buffer, count):gsub("\r", "")
    end
  end
end

-- Types a line, and returns what appears between it and the next prompt.
function Terminal:enter(line)
  self:type(line .. "\n")
  self:await "\n"
  return (self:await("neap> "):gsub("\n?neap> $", ""))
end

-- Calls fn(terminal), and then hangs up. `settings` are for env, and `arguments` for the command.
return function(settings, arguments, fn)
  local master = ffi.C.posix_openpt(FLAGS)
  assert(master >= 0 and ffi.C.unlockpt(master) == 0)
  local command = "exec setsid --ctty env -u NO_COLOR TERM=xterm NEAP_HISTORY= EDITRC=/dev/null"
    .. " %s bin/neap %s <>%s >&0 2>&0"
  local child =
    assert(io.popen(command:format(settings, arguments, ffi.string(ffi.C.ptsname(master)))))
  local ok, problem = pcall(fn, setmetatable({ master = master, shown = "" }, Terminal))
  ffi.C.close(master)
  child:close()
  if not ok then error(problem, 0) end
end
