-- The system's libraries that only some programs need, and that are opened on first use.
local check = require "neap.base.check"
local ffi = require "ffi"

local libraries = {}

---Each is a name, its files, Debian's package, and what needs it.
libraries.ALL = {
  {
    "OpenBLAS",
    "libopenblas.so.0",
    "libopenblas0",
    "matrix products and linear algebra on the CPU",
  },
  {
    "cuSOLVER",
    "libcusolver.so.12 libcusolver.so.11",
    "NVIDIA's libcusolver",
    "linear algebra on a GPU",
  },
  { "cuDNN", "libcudnn.so.9", "NVIDIA's libcudnn9", "faster convolutions on a GPU" },
  { "cuFFT", "libcufft.so.12 libcufft.so.11", "NVIDIA's libcufft", "Fourier transforms on a GPU" },
  { "Oniguruma", "libonig.so.5", "libonig5", "tokenizers" },
  {
    "utf8proc",
    "libutf8proc.so.3 libutf8proc.so.2",
    "libutf8proc-dev",
    "chat templates, and tokenizers that normalise",
  },
  { "libedit", "libedit.so.2 libedit.so.0", "libedit2", "line editing" },
  { "cairo", "libcairo.so.2", "libcairo2", "plots as PNG" },
  { "libzip", "libzip.so.5 libzip.so.4", "libzip-dev", ".npz files" },
  { "libcurl", "libcurl.so.4", "libcurl4", "downloads" },
  { "libcrypto", "libcrypto.so.3 libcrypto.so.1.1", "libssl-dev", "checking downloads" },
  { "libmicrohttpd", "libmicrohttpd.so.12", "libmicrohttpd-dev", "neap serve" },
  { "libturbojpeg", "libturbojpeg.so.0", "libturbojpeg0", "JPEG files" },
  { "libspng", "libspng.so.0", "libspng0", "PNG files" },
  { "libsndfile", "libsndfile.so.1", "libsndfile1", "sound files" },
  { "libsoxr", "libsoxr.so.0", "libsoxr0", "resampling sound" },
  { "protobuf-c", "libprotobuf-c.so.1", "libprotobuf-c1", "ONNX files" },
  {
    "DuckDB",
    "libduckdb.so ~/.local/share/neap/duckdb/lib/libduckdb.so",
    "libduckdb (micromamba create -p ~/.local/share/neap/duckdb -c conda-forge libduckdb=1.3)",
    "Parquet files",
  },
}

---@type table<string, { [1]: any, [2]: string }>
local opened = {}

---@param name string
---@return any library or nil
---@return string file or what to do without it
function libraries.find(name)
  if opened[name] then return opened[name][1], opened[name][2] end
  for _, row in ipairs(libraries.ALL) do
    if row[1] == name then
      for file in row[2]:gmatch "%S+" do
        file = file:gsub("^~", { ["~"] = os.getenv "HOME" })
        local found, library = pcall(ffi.load, file)
        if found then
          opened[name] = { library, file }
          return library, file
        end
      end
      return nil, ("install %s for %s"):format(row[3], row[4])
    end
  end
  error(name .. " is not among neap's libraries")
end

---@param caller string the public function at work
---@param name string
---@return any library
function libraries.open(caller, name)
  local library, cure = libraries.find(name)
  return library or check.fail(caller, "needs %s; on Debian or Ubuntu, %s", name, cure)
end

return libraries
