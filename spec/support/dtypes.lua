-- The dtypes that samples are tried in, and the error that each is allowed.
local dtypes = {}

local SETS = {
  float = "float64 float32 bfloat16 float16",
  integer = "int64 int32 int16 int8 uint8",
  number = "float integer",
  all = "number bool",
}

-- Of max|difference| / max|reference|. For the half types, two steps between neighbouring values.
local TOLERANCES = { float64 = 1e-12, float32 = 1e-5, bfloat16 = 2 ^ -6, float16 = 2 ^ -9 }

function dtypes.is_float(name) return name:find "float" ~= nil end

function dtypes.tolerance(name) return TOLERANCES[name] or 0 end

-- The dtypes that words such as "float int64" stand for.
function dtypes.list(words, names)
  names = names or {}
  for word in words:gmatch "%S+" do
    if SETS[word] then
      dtypes.list(SETS[word], names)
    else
      table.insert(names, word)
    end
  end
  return names
end

-- A number as a tensor of a small integer dtype holds it, after overflow.
function dtypes.wrap(name, value)
  if name == "bool" then return value ~= 0 and 1 or 0 end
  if name == "uint8" then return value % 256 end
  local half = ({ int8 = 2 ^ 7, int16 = 2 ^ 15, int32 = 2 ^ 31 })[name]
  return half and (value + half) % (2 * half) - half or value
end

return dtypes
