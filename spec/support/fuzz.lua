-- The rounds of a fuzzer. Each read must succeed or name its file, and be quick.
local files = require "spec.support.files"

local fuzz = { ROUNDS = tonumber(arg[1]) or 20000, SEED = tonumber(arg[2]) or os.time() }

local MOST_SECONDS = 2

---Reads what `prepare(round)` gives, a function and its path, and at the end removes the folder.
function fuzz.run(name, folder, prepare)
  local refused = 0
  for round = 1, fuzz.ROUNDS do
    local read, path = prepare(round)
    local started = os.clock()
    local ok, problem = pcall(read, path)
    local is_clear = ok or tostring(problem):find(folder, 1, true)
    if not is_clear or os.clock() - started > MOST_SECONDS then
      local cause = is_clear and "slow" or problem
      error(("seed %d, round %d, %s: %s"):format(fuzz.SEED, round, path, cause), 0)
    end
    refused = refused + (ok and 0 or 1)
  end
  files.remove_folder(folder)
  local format = "%s: %d damaged files, of which %d were refused (seed %d)"
  print(format:format(name, fuzz.ROUNDS, refused, fuzz.SEED))
end

return fuzz
