-- Succeeds if neap can use a GPU, and otherwise says why not.
local available, reason = require("neap").cuda.available()
if not available then
  io.stderr:write("neap: using the CPU: ", reason or "there is no GPU", "\n")
end
os.exit(available and 0 or 1)
