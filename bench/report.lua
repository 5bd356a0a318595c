-- Writes the figures that bench/run.sh left in a folder into docs/performance.md, and draws its chart.
--
--   luajit bench/report.lua FOLDER
local PAGE, CHART = "docs/performance.md", "docs/performance.svg"
local MODELS = { "gpt2", "qwen3", "char", "tiny", "cpu" }
local TITLES = { cpu = "tiny, 2 CPU cores" }

---@param path string
---@return string
local function read(path)
  local file = assert(io.open(path))
  local text = file:read "*a"
  file:close()
  return text
end

---@param path string
---@param text string
local function write(path, text)
  local file = assert(io.open(path, "w"))
  assert(file:write(text))
  assert(file:close())
end

local folder = assert(arg[1], "usage: luajit bench/report.lua FOLDER")

---The fields of a run's first line of JSON, with the shortest step of any line.
---@param ... string the parts of its name
---@return table<string, any>
local function run(...)
  local fields = {}
  for key, value in
    read(folder .. "/" .. table.concat({ ... }, ".")):gmatch '"([%w_]+)": "?([^",}]*)'
  do
    fields[key] = fields[key] or tonumber(value) or value
    if key == "step_ms" then fields[key] = math.min(fields[key], tonumber(value)) end
  end
  return fields
end

---@param value number
---@return string with three significant digits
local function short(value)
  return ("%." .. math.max(0, 2 - math.floor(math.log10(value))) .. "f"):format(value)
end

---@return string
local function training_table()
  local lines = {
    "| Model | Mode | PyTorch, ms | neap, ms | Speed-up | Peak GiB, PyTorch / neap | To first step, s, PyTorch / neap |",
    "|---|---|--:|--:|--:|--:|--:|",
  }
  for _, model in ipairs(MODELS) do
    for _, mode in ipairs { "eager", "best", model ~= "cpu" and "deterministic" or nil } do
      local theirs, ours =
        run(model, mode == "eager" and mode or "best", "torch"), run(model, mode, "neap")
      lines[#lines + 1] = ("| %s | %s | %s | %s | %.2f× | %s | %s |"):format(
        TITLES[model] or model,
        mode == "deterministic" and "best, deterministic" or mode,
        short(theirs.step_ms),
        short(ours.step_ms),
        theirs.step_ms / ours.step_ms,
        model == "cpu" and "" or ("%.2f / %.2f"):format(theirs.peak_gib, ours.peak_gib),
        mode == "deterministic" and ""
          or ("%.1f / %.1f"):format(theirs.first_step_s, ours.first_step_s)
      )
    end
  end
  lines[#lines + 1] = ""
  for _, model in ipairs { "gpt2", "cpu" } do
    local theirs, ours = run(model, "best.torch"), run(model, "best.neap")
    lines[#lines + 1] = ("- %s: PyTorch %s, neap %s."):format(ours.device, theirs.torch, ours.neap)
  end
  return table.concat(lines, "\n")
end

---The rows of a benchmark of single ops, each with its best time. cuDNN's attention stands for PyTorch's.
---@param name string
---@return { name: string, time: number, unit: string, rest: string }[]
local function op_rows(name)
  local rows, by_name = {}, {}
  for line in read(folder .. "/" .. name):gmatch "[^\n]+" do
    local title, time, unit, rest = line:match "^(.-)%s+([%d.]+) ([mu]s)%s*(.*)$"
    title = title and title:gsub("torch%.", ""):gsub("^CUDNN_ATTENTION", "attention")
    if title and not by_name[title] then
      by_name[title] = { name = title, time = math.huge, unit = (unit:gsub("u", "µ")) }
      by_name[title].rest, rows[#rows + 1] = rest:gsub("%s+", " "), by_name[title]
    end
    if title then by_name[title].time = math.min(by_name[title].time, tonumber(time)) end
  end
  return rows
end

---@param name string
---@param has_rates boolean
---@return string
local function op_table(name, has_rates)
  local theirs = {}
  for _, row in ipairs(op_rows(name .. ".torch")) do
    theirs[row.name] = row.time
  end
  local lines = {
    "| Op | PyTorch | neap | Speed-up |" .. (has_rates and " neap's rate |" or ""),
    "|---|--:|--:|--:|" .. (has_rates and "--:|" or ""),
  }
  for _, row in ipairs(op_rows(name .. ".neap")) do
    local time = theirs[row.name]
    lines[#lines + 1] = ("| %s | %s | %s %s | %s |%s"):format(
      row.name,
      time and short(time) .. " " .. row.unit or "",
      short(row.time),
      row.unit,
      time and ("%.2f×"):format(time / row.time) or "",
      has_rates and (" %s |"):format((row.rest:gsub(" (%d+%%)", ", %1"))) or ""
    )
  end
  return table.concat(lines, "\n")
end

---@return string
local function chart()
  local left, unit, step = 130, 220, 32
  local bottom, parts = 40 + step * #MODELS, {}
  local function text(x, y, anchor, words)
    parts[#parts + 1] = ('<text x="%d" y="%d" text-anchor="%s">%s</text>'):format(
      x,
      y,
      anchor,
      words
    )
  end
  text(left, 22, "start", "Training steps a second, against PyTorch's best")
  for i, model in ipairs(MODELS) do
    local ratio, y =
      run(model, "best.torch").step_ms / run(model, "best.neap").step_ms, 8 + step * i
    parts[#parts + 1] = ('<rect x="%d" y="%d" width="%d" height="22" fill="#4a90c2"/>'):format(
      left,
      y,
      ratio * unit
    )
    text(left - 8, y + 16, "end", TITLES[model] or model)
    text(left + ratio * unit + 6, y + 16, "start", ("%.2f×"):format(ratio))
  end
  parts[#parts + 1] = ('<path d="M%d 34V%d" stroke="#222" stroke-dasharray="4"/>'):format(
    left + unit,
    bottom
  )
  text(left + unit, bottom + 16, "middle", "PyTorch")
  return ('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 %d" width="720" font-family="sans-serif"'):format(
    bottom + 28
  ) .. ' font-size="13">\n<rect width="100%" height="100%" fill="#fff"/>\n' .. table.concat(
    parts,
    "\n"
  ) .. "\n</svg>\n"
end

local tables =
  { training = training_table(), ops = op_table("ops", true), cpu_ops = op_table("cpu_ops", false) }
local page = read(PAGE):gsub(
  "<!%-%- ([%w_]+) %-%->.-<!%-%- end %-%->",
  function(name) return ("<!-- %s -->\n%s\n<!-- end -->"):format(name, tables[name]) end
)
write(CHART, chart())
write(PAGE, page)
