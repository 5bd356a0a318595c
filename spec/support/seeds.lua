-- The seeds of a property spec. NEAP_SPEC_SEED is the first, and NEAP_SPEC_COUNT how many there are.
local MOST_FAILURES = 3

-- Calls check(seed) for each, and then raises the first few failures together.
return function(default_count, check)
  local first = tonumber(os.getenv "NEAP_SPEC_SEED") or 1
  local count, failures = tonumber(os.getenv "NEAP_SPEC_COUNT") or default_count, {}
  for seed = first, first + count - 1 do
    local ok, message = pcall(check, seed)
    if not ok then table.insert(failures, ("NEAP_SPEC_SEED=%d: %s"):format(seed, message)) end
    if #failures == MOST_FAILURES then break end
  end
  if #failures > 0 then error(table.concat(failures, "\n\n"), 0) end
end
