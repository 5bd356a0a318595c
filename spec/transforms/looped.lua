-- What `vmap` should give: each entry of the list that `example(i)` returns, stacked over i.
local neap = require "neap"

return function(count, example)
  local columns = {}
  for i = 1, count do
    for k, y in ipairs(example(i)) do
      columns[k] = columns[k] or {}
      columns[k][i] = y
    end
  end
  for k, column in ipairs(columns) do
    columns[k] = neap.stack(column)
  end
  return columns
end
