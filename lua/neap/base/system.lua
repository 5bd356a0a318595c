-- What logs, the prompt and the plots need of the operating system.
local core = require "neap.core"
local ffi = require "ffi"

local system = {}

-- Under names of our own, so that a host may declare the same functions in its own way.
ffi.cdef [[
  int neap_ioctl(int descriptor, unsigned long request, ...) __asm__("ioctl");
  int neap_mkdir(const char *path, unsigned mode) __asm__("mkdir");
  int neap_chmod(const char *path, unsigned mode) __asm__("chmod");
  int neap_usleep(unsigned microseconds) __asm__("usleep");
  int neap_getpid(void) __asm__("getpid");
  long neap_readlink(const char *path, char *target, size_t capacity) __asm__("readlink");
  const char *neap_strerror(int number) __asm__("strerror");
]]

local TIOCGWINSZ, EEXIST = 0x5413, 17

---How the source names of neap's own Lua files begin.
system.root = debug.getinfo(1, "S").source:gsub("base/system%.lua$", "")

---Whether escape codes for colour may be written to a descriptor.
---@param descriptor integer
---@return boolean
function system.has_colour(descriptor)
  return core.is_terminal(descriptor)
    and (os.getenv "NO_COLOR" or "") == ""
    and os.getenv "TERM" ~= "dumb"
end

---@param descriptor integer where the text will go
---@param code string such as "31" for red
---@param text string
---@return string
function system.paint(descriptor, code, text)
  return system.has_colour(descriptor) and ("\27[%sm%s\27[0m"):format(code, text) or text
end

---@return integer columns of the terminal, or 80
function system.columns()
  local size = ffi.new "unsigned short[4]"
  return ffi.C.neap_ioctl(1, TIOCGWINSZ, size) == 0 and size[1] > 0 and size[1] or 80
end

---@param number integer an errno
---@return string
function system.explain(number) return ffi.string(ffi.C.neap_strerror(number)) end

---Makes a folder and those above it.
---@param path string
---@return string? problem
function system.make_folder(path)
  if path == "" or path:find "%z" then return "it is no path" end
  for last in (path .. "/"):gmatch "[^/]()/" do
    if ffi.C.neap_mkdir(path:sub(1, last - 1), tonumber("777", 8)) ~= 0 then
      local number = ffi.errno()
      if number ~= EEXIST then return system.explain(number) end
    end
  end
end

---@param path string
---@param permissions integer
function system.set_mode(path, permissions) ffi.C.neap_chmod(path, permissions) end

---@param path string of a file that only its owner should read
function system.make_private(path) system.set_mode(path, tonumber("600", 8)) end

---@param seconds number which a signal may cut short
function system.sleep(seconds) ffi.C.neap_usleep(seconds * 1e6) end

---@return integer
function system.process_id() return ffi.C.neap_getpid() end

---@param path string
---@return string? target if it is a symbolic link
function system.link_target(path)
  local target = ffi.new "char[4096]"
  local length = ffi.C.neap_readlink(path, target, 4096)
  return length > 0 and ffi.string(target, length) or nil
end

---Finds a file that is installed inside the library, and lies at the top of a checkout.
---@param name string such as "docs/reference/nn.md"
---@return string path
function system.resource(name)
  local folder = system.root:sub(2)
  return core.exists(folder .. name) and folder .. name or folder:gsub("lua/neap/$", "") .. name
end

---@param path string
---@return string? text
---@return string? problem
function system.read(path)
  local file, problem = io.open(path, "rb")
  if not file then return nil, problem end
  local text, cause = file:read "*a"
  file:close()
  return text, cause and ("%s: %s"):format(path, cause)
end

return system
