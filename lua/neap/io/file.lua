-- Files being read and written. Every failure is an error that names the file.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local ffi = require "ffi"
local utf8 = require "neap.base.utf8"

local file = {}

local LONGEST_CAUSE = 2 ^ 16 -- bytes

---@class neap.File
---@field path string
---@field part string? what is being read or written, for messages
---@field protected handle userdata
---@field caller string the public function at work

---Raises an error about this file. It may quote names from it, whose control codes a terminal would obey.
---@param self neap.File
---@param format string
---@param ... any
---@return any ... never
local function fail(self, format, ...)
  local cause = (self.part and self.part .. ": " or "") .. format:format(...)
  check.fail(
    self.caller,
    "%s: %s",
    self.path,
    (cause:sub(1, LONGEST_CAUSE):gsub("[^\n]+", utf8.printable))
  )
end

---@param self neap.File
---@param result any
---@param second any the cause, if there is no result
---@return any, any
local function must(self, result, second)
  if not result then fail(self, "%s", second) end
  return result, second
end

---@class neap.Reader: neap.File
---@field size integer
local Reader = { fail = fail }
Reader.__index = Reader

---Moves to a range of the file, which is then read in order.
---@param offset integer from 0
---@param bytes integer
---@param is_summing boolean? for `crc`
---@return neap.Reader
function Reader:range(offset, bytes, is_summing)
  must(self, core.read_range(self.handle, offset, bytes, is_summing))
  return self
end

---Until the next range, takes its bytes from a library in place of the file.
---@param pull ffi.cdata* a C function; see src/io/reader.h
---@param source ffi.cdata* its first argument
---@return neap.Reader
function Reader:redirect(pull, source)
  local function address(pointer) return tonumber(ffi.cast("uintptr_t", pointer)) end
  core.redirect_reader(self.handle, address(pull), address(source))
  return self
end

---@param bytes integer
---@return string
function Reader:string(bytes) return (must(self, core.read_string(self.handle, bytes))) end

---@param element neap.Element
---@param shape integer[]
---@param is_big_endian boolean?
---@param may_map boolean?
---@return Tensor
function Reader:tensor(element, shape, is_big_endian, may_map)
  local narrow = element.is_widened and element.size or nil
  return (
    must(self, core.read_tensor(self.handle, element.dtype, shape, narrow, is_big_endian, may_map))
  )
end

---@param offset integer
---@param width integer
---@return userdata tokens which outlive the reader
function Reader:map_tokens(offset, width)
  return (must(self, core.open_tokens(self.handle, offset, width)))
end

---@param described integer bytes, by the header
---@param size integer bytes that there are
function Reader:expect_size(described, size)
  if described == size then return end
  local fault = described > size and "cut short" or "too long"
  self:fail("it is %s: its header describes %.0f bytes, not %.0f", fault, described, size)
end

---@return integer crc of what was read from the range
function Reader:crc() return (select(2, core.reader_status(self.handle))) end

---@class neap.Writer: neap.File
local Writer = { fail = fail }
Writer.__index = Writer

---Ends one range of the file and starts the next.
---@param is_summing boolean?
---@return integer size of the file
---@return integer crc of the range that ended, if it was summing
function Writer:range(is_summing) return core.write_range(self.handle, is_summing) end

---@param bytes string
---@param offset integer? where to write; the default is to append
function Writer:string(bytes, offset) must(self, core.write_string(self.handle, bytes, offset)) end

---Appends the elements in row-major order.
---@param x Tensor
function Writer:tensor(x)
  local mark = core.mark()
  must(self, core.write_tensor(self.handle, absent.present(x:detach():contiguous():to "cpu")))
  core.keep(mark)
end

---@param class table
---@param caller string
---@param path string
---@param open function
---@return any
local function start(class, caller, path, open)
  local self = setmetatable({ caller = caller, path = path }, class)
  if path:find "%z" then fail(self, "the path holds a zero byte") end
  self.handle = must(self, open(path))
  return self
end

---@param close function
---@param handle userdata
---@param ok boolean
---@param ... any the results, or the error
---@return any ...
local function finish(close, handle, ok, ...)
  close(handle)
  return check.conclude(ok, ...)
end

---Calls `fn(reader, ...)` and returns its results.
---@param caller string the public function at work
---@param path string
---@param fn fun(reader: neap.Reader, ...): ...
---@param ... any
---@return any ...
function file.read(caller, path, fn, ...)
  local reader = start(Reader, caller, path, core.open_reader)
  reader.size = core.reader_status(reader.handle)
  return finish(core.close_reader, reader.handle, pcall(fn, reader, ...))
end

---Calls `fn(writer, ...)`. What it wrote replaces the file only if it returns.
---@param caller string the public function at work
---@param path string
---@param fn fun(writer: neap.Writer, ...)
---@param ... any
function file.write(caller, path, fn, ...)
  local writer = start(Writer, caller, path, core.open_writer)
  local function write(...)
    fn(writer, ...)
    writer.part = nil
    must(writer, core.commit(writer.handle))
  end
  finish(core.close_writer, writer.handle, pcall(write, ...))
end

---False only if there is surely no such file.
---@param path string
---@return boolean
function file.exists(path) return core.exists(path) end

return file
