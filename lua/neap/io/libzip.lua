-- The part of libzip that neap calls.
local ffi = require "ffi"
local libraries = require "neap.base.libraries"

ffi.cdef [[
  typedef struct {
    uint64_t valid;
    const char *name;
    uint64_t index, size, packed;
    long time;
    uint32_t crc;
    uint16_t method, encryption;
    uint32_t flags;
  } neap_zip_stat_t;
  typedef struct { int64_t offset; int whence; } neap_zip_seek_t;
  typedef int64_t (*neap_zip_callback)(void *state, char *data, uint64_t bytes, int command);

  void *neap_zip_open(const char *path, int flags, int *error) __asm__("zip_open");
  void *neap_zip_open_from_source(void *source, int flags, void *error) __asm__("zip_open_from_source");
  int neap_zip_close(void *archive) __asm__("zip_close");
  void neap_zip_discard(void *archive) __asm__("zip_discard");
  const char *neap_zip_strerror(void *archive) __asm__("zip_strerror");
  int neap_zip_error_to_str(char *text, uint64_t capacity, int error, int cause) __asm__("zip_error_to_str");

  int64_t neap_zip_get_num_entries(void *archive, uint32_t flags) __asm__("zip_get_num_entries");
  int neap_zip_stat_index(void *archive, uint64_t index, uint32_t flags, neap_zip_stat_t *stat) __asm__("zip_stat_index");
  void *neap_zip_fopen_index(void *archive, uint64_t index, uint32_t flags) __asm__("zip_fopen_index");
  int64_t neap_zip_fread(void *member, void *out, uint64_t bytes) __asm__("zip_fread");
  const char *neap_zip_file_strerror(void *member) __asm__("zip_file_strerror");
  int neap_zip_fclose(void *member) __asm__("zip_fclose");

  void *neap_zip_source_create(neap_zip_callback callback, void *state, void *error) __asm__("zip_source_function_create");
  void neap_zip_source_free(void *source) __asm__("zip_source_free");
  int64_t neap_zip_file_add(void *archive, const char *name, void *source, uint32_t flags) __asm__("zip_file_add");
  int neap_zip_set_compression(void *archive, uint64_t index, int32_t method, uint32_t level) __asm__("zip_set_file_compression");
  int neap_zip_set_dostime(void *archive, uint64_t index, uint16_t time, uint16_t date, uint32_t flags) __asm__("zip_file_set_dostime");
]]

---@param caller string the public function at work
---@return any library
return function(caller) return libraries.open(caller, "libzip") end
