-- Runs commands for the specs of whole programs.
local shell = {}

-- Returns what a command printed on both streams, and its exit status.
function shell.run(command)
  local pipe = assert(io.popen(('(%s) 2>&1; echo "exit $?"'):format(command)))
  local output, status = pipe:read("*a"):match "^(.*)exit (%d+)\n$"
  pipe:close()
  return output, tonumber(status)
end

return shell
