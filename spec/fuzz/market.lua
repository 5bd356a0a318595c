-- Damages good Matrix Market files at random. Each must then load, or be refused by name, and quickly.
-- usage: luajit spec/fuzz/market.lua [rounds] [seed]
local files = require "spec.support.files"
local fuzz = require "spec.support.fuzz"
local neap = require "neap"

local PIECES = { "\0", "\255", "\n", "\r", " ", "\n\n%" }
for piece in
  ("0 1 9 - + . e D % nan inf 1e300 2000000000 4294967297 array pattern symmetric"):gmatch "%S+"
do
  table.insert(PIECES, piece)
end

local function damage(bytes)
  local at, kind = math.random(math.min(30, #bytes), #bytes), math.random(12)
  if kind == 1 then return bytes:sub(1, at) end
  local piece = kind < 4 and string.char(math.random(0, 255)) or PIECES[math.random(#PIECES)]
  return bytes:sub(1, at - 1) .. piece .. bytes:sub(at + math.random(0, 2))
end

-- What loads is multiplied too, since the kernels trust its indices.
local function load(path)
  local a = neap.sparse.mmread(path)
  if math.max(unpack(a.shape)) > 1000 then return end
  a = a * 0.5
  a:matmul(a:t()):matmul(neap.ones({ a:size(1), 3 }, { dtype = a.dtype }))
end

math.randomseed(fuzz.SEED)
neap.seed(fuzz.SEED)
local folder, all = files.make_folder(), {}
local path = folder .. "a.mtx"
local function add(a, options)
  neap.sparse.mmwrite(path, a, options)
  table.insert(all, files.read(path))
end
local x = (neap.randn(4, 4) * 2):round()
for _, a in ipairs { x / 4, x:to "int64", (neap.complex(x, x:flip(1))) } do
  for symmetry, each in pairs {
    general = a,
    hermitian = a + a:adjoint(),
    ["skew-symmetric"] = a - a:t(),
  } do
    add(each, { symmetry = symmetry, comment = "a" })
    add(each:to_sparse(), { symmetry = symmetry })
  end
end
add(x:to_sparse(), { pattern = true })
table.sort(all)
assert(os.execute("gzip -n " .. path) == 0)
table.insert(all, files.read(path .. ".gz"))

fuzz.run("market", folder, function(round)
  local bytes = all[round % #all + 1]
  for _ = 1, math.random(2) do
    bytes = damage(bytes)
  end
  return load, files.write(path, bytes)
end)
