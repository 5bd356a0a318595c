-- Runs many checks inside one spec, and reports all that fail together.
local MOST_SHOWN = 10

-- Calls body(try), where try(case, variant, check) runs one check.
return function(body)
  local failures, count = {}, 0
  body(function(case, variant, check)
    count = count + 1
    local ok, problem = pcall(check)
    if ok then return end
    if type(problem) == "table" then problem = problem.message end
    failures[#failures + 1] = ("%s, %s: %s"):format(tostring(case), variant, tostring(problem))
  end)
  if count == 0 then error("nothing was checked", 2) end
  if #failures > 0 then
    local shown = table.concat(failures, "\n", 1, math.min(#failures, MOST_SHOWN))
    error(("%d of %d checks failed:\n%s"):format(#failures, count, shown), 2)
  end
end
