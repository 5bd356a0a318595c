-- The part of libsndfile that neap calls.
local ffi = require "ffi"
local libraries = require "neap.base.libraries"

ffi.cdef [[
  typedef struct { int64_t frames; int rate, channels, format, sections, seekable; } neap_sf_info_t;
  typedef struct {
    int64_t (*size)(void *state);
    int64_t (*seek)(int64_t offset, int whence, void *state);
    int64_t (*read)(void *out, int64_t bytes, void *state);
    int64_t (*write)(const char *data, int64_t bytes, void *state);
    int64_t (*tell)(void *state);
  } neap_sf_io_t;

  void *neap_sf_open(const char *path, int mode, neap_sf_info_t *info) __asm__("sf_open");
  void *neap_sf_open_virtual(neap_sf_io_t *io, int mode, neap_sf_info_t *info, void *state) __asm__("sf_open_virtual");
  int neap_sf_close(void *sound) __asm__("sf_close");
  int neap_sf_error(void *sound) __asm__("sf_error");
  const char *neap_sf_strerror(void *sound) __asm__("sf_strerror");
  int neap_sf_command(void *sound, int command, void *data, int size) __asm__("sf_command");
  int64_t neap_sf_seek(void *sound, int64_t frames, int whence) __asm__("sf_seek");
  int64_t neap_sf_read(void *sound, float *out, int64_t frames) __asm__("sf_readf_float");
  int64_t neap_sf_write(void *sound, const float *data, int64_t frames) __asm__("sf_writef_float");
]]

local sndfile = {}

---@param caller string the public function at work
---@return any library
function sndfile.open(caller) return libraries.open(caller, "libsndfile") end

---The library's words on the last failure, of a file or, with nil, of opening one.
---@param library any
---@param sound ffi.cdata*?
---@return string
function sndfile.cause(library, sound)
  return (ffi.string(library.neap_sf_strerror(sound)):gsub("^Error : ", ""):gsub("%.$", ""))
end

return sndfile
