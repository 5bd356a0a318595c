---Short text for some lines of the user's code, as in "model.lua:3,7 train.lua:12".
---@param lines string[] each as "file:line"
---@return string
return function(lines)
  local files, numbers = {}, {}
  for _, line in ipairs(lines) do
    local file, number = line:match "([^/]*):(%d+)$"
    if not numbers[file] then
      files[#files + 1], numbers[file] = file, {}
    end
    table.insert(numbers[file], tonumber(number))
  end
  for i, file in ipairs(files) do
    table.sort(numbers[file])
    files[i] = file .. ":" .. table.concat(numbers[file], ",")
  end
  return table.concat(files, " ")
end
