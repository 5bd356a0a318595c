-- JSON Lines: one object on each line.
local check = require "neap.base.check"
local core = require "neap.core"
local text = require "neap.data.text"

---@param path string
---@return table[]
return function(path)
  local records, number, list = {}, 0, {}
  for line in text.read(path):gmatch "([^\n]*)\n?" do
    number = number + 1
    if line:find "%S" then
      local record, cause = core.parse_json(line, nil, list)
      if cause then
        cause = cause:gsub("%(line 1, ", "(")
        check.fail("read_jsonl", "%s: line %d is not JSON: %s", path, number, cause)
      elseif type(record) ~= "table" or getmetatable(record) == list then
        check.fail("read_jsonl", "%s: line %d is not a JSON object", path, number)
      end
      records[#records + 1] = record
    end
  end
  return records
end
