-- The rows of a Parquet file as tables, streamed through DuckDB.
local check = require "neap.base.check"
local disk = require "neap.io.disk"
local ffi = require "ffi"
local json = require "neap.io.json"
local open_duckdb = require "neap.data.duckdb"

local BOOLEAN, DOUBLE, BLOB, DECIMAL, LIST, STRUCT, MAP, ARRAY = 1, 11, 18, 19, 24, 25, 26, 33

local SETTINGS = {
  autoinstall_known_extensions = "false",
  autoload_known_extensions = "false",
  temp_directory = "",
  threads = "1",
}

-- These keep it from holding what it has read, and from reading ahead. Older versions refuse them.
local FRUGAL = { "enable_external_file_cache = false", "streaming_buffer_size = '1KB'" }

local duck ---@type table<string, function>

---@alias neap.Cell fun(row: integer): any

---How to read a column or a part of one: the SQL type to cast it to, and what then reads a vector.
---@alias neap.Column { type: string, open: fun(vector: ffi.cdata*): neap.Cell }

---@param sql_type string
---@param ctype string of a vector's data
---@param make fun(data: any, vector: ffi.cdata*): neap.Cell for the rows that are not null
---@return neap.Column
local function column_of(sql_type, ctype, make)
  local function open(vector)
    local cell = make(ffi.cast(ctype, duck.vector_get_data(vector)), vector)
    local validity = duck.vector_get_validity(vector)
    if validity == nil then return cell end
    return function(row)
      if duck.validity_row_is_valid(validity, row) then return cell(row) end
    end
  end
  return { type = sql_type, open = open }
end

---@param data any
---@return neap.Cell
local function plain(data)
  return function(row) return data[row] end
end

---@param data any
---@return neap.Cell
local function strings(data)
  return function(row)
    local length = data[row].length
    return ffi.string(length <= 12 and data[row].within or data[row].apart, length)
  end
end

---@param names string[]
---@param columns neap.Column[]
---@param vector_of fun(holder: ffi.cdata*, place: integer): ffi.cdata*
---@param holder ffi.cdata* a chunk, or the vector of a struct
---@return neap.Cell
local function records(names, columns, vector_of, holder)
  local cells = {}
  for i, column in ipairs(columns) do
    cells[i] = column.open(vector_of(holder, i - 1))
  end
  return function(row)
    local record = {}
    for i, name in ipairs(names) do
      record[name] = cells[i](row)
    end
    return record
  end
end

---@param names string[]
---@param columns neap.Column[]
---@return neap.Column
local function struct_of(names, columns)
  local fields = {}
  for i, name in ipairs(names) do
    fields[i] = ('"%s" %s'):format(name:gsub('"', '""'), columns[i].type)
  end
  return column_of(
    ("STRUCT(%s)"):format(table.concat(fields, ", ")),
    "void *",
    function(_, vector) return records(names, columns, duck.struct_vector_get_child, vector) end
  )
end

---@param item neap.Column
---@param sql_type string
---@return neap.Column
local function list_of(item, sql_type)
  return column_of(sql_type, "neap_duckdb_list *", function(data, vector)
    local cell = item.open(duck.list_vector_get_child(vector))
    return function(row)
      local list, before = json.list {}, tonumber(data[row].offset) - 1
      for i = 1, tonumber(data[row].length) do
        list[i] = cell(before + i)
      end
      return list
    end
  end)
end

---Numbers of any type become Lua's, and whatever else Lua has no type for, such as a date, text.
---@param logical ffi.cdata* a type, which is destroyed
---@return neap.Column
local function plan(logical)
  local id = duck.get_type_id(logical)
  local column
  if id == BOOLEAN then
    column = column_of("BOOLEAN", "bool *", plain)
  elseif id > BOOLEAN and id <= DOUBLE or id == DECIMAL then
    column = column_of("DOUBLE", "double *", plain)
  elseif id == LIST or id == ARRAY then
    local item =
      plan((id == LIST and duck.list_type_child_type or duck.array_type_child_type)(logical))
    column = list_of(item, item.type .. "[]")
  elseif id == MAP then
    local key, value =
      plan(duck.map_type_key_type(logical)), plan(duck.map_type_value_type(logical))
    local pair = struct_of({ "key", "value" }, { key, value })
    column = list_of(pair, ("MAP(%s, %s)"):format(key.type, value.type))
  elseif id == STRUCT then
    local names, columns = {}, {}
    for i = 1, tonumber(duck.struct_type_child_count(logical)) do
      local name = duck.struct_type_child_name(logical, i - 1)
      names[i], columns[i] = ffi.string(name), plan(duck.struct_type_child_type(logical, i - 1))
      duck.free(name)
    end
    column = struct_of(names, columns)
  else
    column = column_of(id == BLOB and "BLOB" or "VARCHAR", "neap_duckdb_string *", strings)
  end
  duck.destroy_logical_type(ffi.new("void *[1]", logical))
  return column
end

---@class neap.Parquet
---@field caller string
---@field path string
---@field stream file*
---@field own any DuckDB's handles
local Parquet = {}
Parquet.__index = Parquet

local Handles = ffi.typeof [[struct {
  void *database[1], *connection[1], *statement[1], *chunk[1];
  neap_duckdb_result result;
}]]

---@param own any
local function end_query(own)
  duck.destroy_data_chunk(own.chunk)
  duck.destroy_result(own.result)
  duck.destroy_prepare(own.statement)
end

---@param own any
local function release(own)
  end_query(own)
  duck.disconnect(own.connection)
  duck.close(own.database)
end

function Parquet:close()
  release(self.own)
  if io.type(self.stream) == "file" then self.stream:close() end
end

---@param message ffi.cdata* DuckDB's, or NULL if all is well
function Parquet:check(message)
  if message == nil then return end
  local cause = ffi.string(message):match("[^\n]*"):gsub(" ?['\"]?/dev/fd/%d+['\"]?", "")
  self:close()
  check.fail(self.caller, "%s cannot be read as Parquet: %s", self.path, cause)
end

---DuckDB is given the open file, since it would read a name as a pattern or an address.
---@param columns string
---@param rest string?
function Parquet:select(columns, rest)
  local own, query = self.own, "SELECT %s FROM read_parquet(?, hive_partitioning = false) %s"
  end_query(own)
  duck.prepare(own.connection[0], query:format(columns, rest or ""), own.statement)
  self:check(duck.prepare_error(own.statement[0]))
  duck.bind_varchar(own.statement[0], 1, "/dev/fd/" .. disk.descriptor(self.stream))
  duck.execute_prepared_streaming(own.statement[0], own.result)
  self:check(duck.result_error(own.result))
end

---@param names string[]
---@param columns neap.Column[]
---@return neap.Cell? cell for the next rows, if there are any
---@return integer count
function Parquet:fetch(names, columns)
  local own = self.own
  duck.destroy_data_chunk(own.chunk)
  own.chunk[0] = duck.fetch_chunk(own.result)
  if own.chunk[0] == nil then
    self:check(duck.result_error(own.result))
    self:close()
    return nil, 0
  end
  local count = tonumber(duck.data_chunk_get_size(own.chunk[0])) --[[@as integer]]
  return records(names, columns, duck.data_chunk_get_vector, own.chunk[0]), count
end

---@param caller string
---@param path string
---@return neap.Parquet
local function connect(caller, path)
  duck = duck or open_duckdb(caller)
  local stream, problem = io.open(path, "rb")
  if not stream then check.fail(caller, "%s", problem) end
  local own, config, message = ffi.gc(Handles(), release), ffi.new "void *[1]", ffi.new "char *[1]"
  local self = setmetatable({ caller = caller, path = path, stream = stream, own = own }, Parquet)
  duck.create_config(config)
  for name, value in pairs(SETTINGS) do
    duck.set_config(config[0], name, value)
  end
  duck.open_ext(nil, self.own.database, config[0], message)
  duck.destroy_config(config)
  self:check(message[0])
  duck.connect(self.own.database[0], self.own.connection)
  for _, setting in ipairs(FRUGAL) do
    duck.query(self.own.connection[0], "SET " .. setting, nil)
  end
  return self
end

---Starts the query of the rows.
---@param wanted string?
---@return string[] names
---@return neap.Column[] columns
function Parquet:select_rows(wanted)
  self:select("*", "LIMIT 0")
  local names, columns, casts = {}, {}, {}
  for i = 1, tonumber(duck.column_count(self.own.result)) do
    names[i] = ffi.string(duck.column_name(self.own.result, i - 1))
    columns[i] = plan(duck.column_logical_type(self.own.result, i - 1))
    casts[i] = ("CAST(#%d AS %s)"):format(i, columns[i].type)
    if names[i] == wanted then
      names, columns, casts = { wanted }, { columns[i] }, { casts[i] }
      break
    end
  end
  self:select(table.concat(casts, ", "))
  return names, columns
end

---@param caller string the public function at work
---@param path string
---@param wanted string? the one column to read; a file that lacks it gives all
---@return neap.Rows
return function(caller, path, wanted)
  local file = connect(caller, path)
  file:select "CAST(count(*) AS DOUBLE)"
  local total = assert(file:fetch({ "n" }, { column_of("DOUBLE", "double *", plain) }))(0).n
  local names, columns = file:select_rows(wanted)
  local done, row, cell, count = 0, 0, file:fetch(names, columns)
  return {
    next = function()
      while cell and row == count do
        row, cell, count = 0, nil, 0 -- if the next fails, the chunk is gone
        cell, count = file:fetch(names, columns)
      end
      if not cell then return nil end
      done, row = done + 1, row + 1
      return cell(row - 1), done
    end,
    share = function() return done / math.max(total, 1) end,
    close = function()
      cell = nil
      file:close()
    end,
  }
end
