-- Writes the figures that bench/run.sh left in a folder into docs/performance.md, and draws its chart.
-- A table whose results are not all there stays as it is.
--
--   luajit bench/report.lua FOLDER
local PAGE, CHART = "docs/performance.md", "docs/performance.svg"
local MODELS = { "gpt2", "qwen3", "char", "tiny", "cpu" }
local TITLES = { cpu = "tiny, 2 CPU cores" }
local ZOO = { "modern", "packed", "moe", "vit", "resnet50", "mlp", "lstm" }
local PAPERS = { "sandwich", "parallel", "dit" }
local CHARTED = {
  { "training", "Built-in models" },
  { "zoo", "The zoo, written as users write them" },
  { "papers", "Layers from recent papers, written by hand" },
}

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

---@param name string
---@return string what a run printed
local function output_of(name)
  local ok, text = pcall(read, folder .. "/" .. name)
  if not ok or text == "" then error { missing = name } end
  return text
end

---The fields of a run's first line of JSON, with the shortest step of any line.
---@param ... string the parts of its name
---@return table<string, any>
local function run(...)
  local fields = {}
  for key, value in output_of(table.concat({ ... }, ".")):gmatch '"([%w_]+)": "?([^",}]*)' do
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
  for line in output_of(name):gmatch "[^\n]+" do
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

---@param part string
---@param models string[]
---@return string
local function zoo_table(part, models)
  local has_gpu, logs, versions = part ~= "zoo_cpu", 0, nil
  local lines = {
    "| Model | PyTorch, ms | neap, ms | Speed-up | Peak GiB, PyTorch / neap | To first step, s, PyTorch / neap | Last loss, PyTorch / neap |",
    "|---|--:|--:|--:|--:|--:|--:|",
  }
  if not has_gpu then
    lines = {
      "| Model | PyTorch, ms | neap, ms | Speed-up | Last loss, PyTorch / neap |",
      "|---|--:|--:|--:|--:|",
    }
  end
  for _, model in ipairs(models) do
    local theirs, ours = run(part, model, "torch"), run(part, model, "neap")
    local ratio = theirs.step_ms / ours.step_ms
    local cells = { model, short(theirs.step_ms), short(ours.step_ms), ("%.2f×"):format(ratio) }
    if has_gpu then
      table.insert(cells, ("%.2f / %.2f"):format(theirs.peak_gib, ours.peak_gib))
      table.insert(cells, ("%.1f / %.1f"):format(theirs.first_step_s, ours.first_step_s))
    end
    table.insert(cells, ("%.2f / %.2f"):format(theirs.last_loss, ours.last_loss))
    lines[#lines + 1] = "| " .. table.concat(cells, " | ") .. " |"
    logs = logs + math.log(ratio)
    versions = ("%s: PyTorch %s, neap %s."):format(ours.device, theirs.torch, ours.neap)
  end
  local mean = ("| geometric mean | | | %.2f× |"):format(math.exp(logs / #models))
  lines[#lines + 1] = mean .. (" |"):rep(has_gpu and 3 or 1)
  return table.concat(lines, "\n") .. "\n\n- " .. versions
end

---The best speed-ups in one of the page's tables, so that the chart also shows parts measured earlier.
---@param page string
---@param name string
---@return { name: string, ratio: number }[]
local function speed_ups(page, name)
  local bars = {}
  for line in page:match("<!%-%- " .. name .. " %-%->(.-)<!%-%- end %-%->"):gmatch "[^\n]+" do
    local title, second, ratio = line:match "^| (.-) |(.-)|.- ([%d.]+)× |"
    if title and (name ~= "training" or second == " best ") then
      bars[#bars + 1] = { name = title, ratio = tonumber(ratio) }
    end
  end
  return bars
end

---@param page string
---@return string
local function chart(page)
  local groups, largest = {}, 2
  for _, group in ipairs(CHARTED) do
    local bars = speed_ups(page, group[1])
    if #bars > 0 then groups[#groups + 1] = { title = group[2], bars = bars } end
    for _, bar in ipairs(bars) do
      largest = math.max(largest, bar.ratio)
    end
  end
  local left, unit, step, y, parts = 130, math.floor(520 / largest), 24, 22, {}
  local function add(format, ...) parts[#parts + 1] = format:format(...) end
  local function text(x, baseline, anchor, words)
    add('<text x="%d" y="%d" text-anchor="%s">%s</text>', x, baseline, anchor, words)
  end
  text(left, y, "start", "Training steps a second, against PyTorch's best")
  for _, group in ipairs(groups) do
    add('<text x="%d" y="%d" font-weight="bold">%s</text>', left, y + 28, group.title)
    y = y + 36
    local top = y
    for _, bar in ipairs(group.bars) do
      local colour = bar.name == "geometric mean" and "#1f4e73" or "#4a90c2"
      add(
        '<rect x="%d" y="%d" width="%d" height="18" fill="%s"/>',
        left,
        y + 3,
        bar.ratio * unit,
        colour
      )
      text(left - 8, y + 17, "end", bar.name)
      text(left + math.max(bar.ratio, 1) * unit + 6, y + 17, "start", ("%.2f×"):format(bar.ratio))
      y = y + step
    end
    add('<path d="M%d %dV%d" stroke="#222" stroke-dasharray="4"/>', left + unit, top, y)
  end
  text(left + unit, y + 16, "middle", "PyTorch")
  return table.concat({
    ('<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 %d" width="720" font-family="sans-serif" font-size="13">'):format(
      y + 28
    ),
    '<rect width="100%" height="100%" fill="#fff"/>',
    table.concat(parts, "\n"),
    "</svg>\n",
  }, "\n")
end

local TABLES = {
  training = training_table,
  zoo = function() return zoo_table("zoo", ZOO) end,
  papers = function() return zoo_table("papers", PAPERS) end,
  zoo_cpu = function() return zoo_table("zoo_cpu", ZOO) end,
  ops = function() return op_table("ops", true) end,
  cpu_ops = function() return op_table("cpu_ops", false) end,
}

local page = read(PAGE):gsub("<!%-%- ([%w_]+) %-%->.-<!%-%- end %-%->", function(name)
  local ok, result = pcall(TABLES[name])
  if ok then return ("<!-- %s -->\n%s\n<!-- end -->"):format(name, result) end
  if type(result) ~= "table" then error(result, 0) end
  print(("bench: kept the table '%s', since %s has no results"):format(name, result.missing))
end)
write(CHART, chart(page))
write(PAGE, page)
