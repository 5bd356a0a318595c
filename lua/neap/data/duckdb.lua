-- The part of DuckDB that neap calls. Every handle is a plain pointer here.
local ffi = require "ffi"
local libraries = require "neap.base.libraries"

ffi.cdef [[
  typedef struct { uint64_t unused[5]; void *data; } neap_duckdb_result;
  typedef struct { uint64_t offset, length; } neap_duckdb_list;
  typedef union {
    struct { uint32_t length; char within[12]; };
    struct { uint32_t unused[2]; const char *apart; };
  } neap_duckdb_string;
]]

-- Under names of our own, so that a host may declare the same functions in its own way.
ffi.cdef((([[
  int create_config(void **config);
  int set_config(void *config, const char *name, const char *value);
  void destroy_config(void **config);
  int open_ext(const char *path, void **database, void *config, char **error);
  void close(void **database);
  int connect(void *database, void **connection);
  void disconnect(void **connection);
  void free(void *memory);

  int query(void *connection, const char *query, neap_duckdb_result *result);
  int prepare(void *connection, const char *query, void **statement);
  const char *prepare_error(void *statement);
  int bind_varchar(void *statement, uint64_t place, const char *value);
  int execute_prepared_streaming(void *statement, neap_duckdb_result *result);
  void destroy_prepare(void **statement);
  const char *result_error(neap_duckdb_result *result);
  void destroy_result(neap_duckdb_result *result);

  uint64_t column_count(neap_duckdb_result *result);
  const char *column_name(neap_duckdb_result *result, uint64_t column);
  void *column_logical_type(neap_duckdb_result *result, uint64_t column);
  int get_type_id(void *type);
  void *list_type_child_type(void *type);
  void *array_type_child_type(void *type);
  void *map_type_key_type(void *type);
  void *map_type_value_type(void *type);
  uint64_t struct_type_child_count(void *type);
  char *struct_type_child_name(void *type, uint64_t field);
  void *struct_type_child_type(void *type, uint64_t field);
  void destroy_logical_type(void **type);

  void *fetch_chunk(neap_duckdb_result result);
  uint64_t data_chunk_get_size(void *chunk);
  void *data_chunk_get_vector(void *chunk, uint64_t column);
  void destroy_data_chunk(void **chunk);
  void *vector_get_data(void *vector);
  uint64_t *vector_get_validity(void *vector);
  bool validity_row_is_valid(uint64_t *validity, uint64_t row);
  void *list_vector_get_child(void *vector);
  void *struct_vector_get_child(void *vector, uint64_t field);
]]):gsub("([%w_]+)(%b());", 'neap_duckdb_%1%2 __asm__("duckdb_%1");')))

---@param caller string the public function at work
---@return table<string, function> functions by their names, less "duckdb_"
return function(caller)
  local library = libraries.open(caller, "DuckDB")
  return setmetatable({}, {
    __index = function(self, name)
      self[name] = library["neap_duckdb_" .. name]
      return self[name]
    end,
  })
end
