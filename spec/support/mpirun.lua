-- Runs a script as several ranks, under Open MPI on loopback.
local core = require "neap.core"
local process = require "spec.support.process"

local mpirun = {}

local LAUNCHER = [[
  timeout -k 5 100 mpirun --allow-run-as-root --oversubscribe --bind-to none --stdin none
  --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo
  --mca mpi_yield_when_idle 1 --mca odls_base_sigkill_timeout 0
]]

-- NCCL lets ranks share a card if it takes them to be on different machines.
local AS_OWN_HOST = 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$@"'

local module = package.searchpath("neap.core", package.cpath):gsub("core%.so$", "mpi.so")
local version = process.run({ "-v" }, {}, { "sh", "-c", "mpirun --version" })

mpirun.absent = not (core.exists(module) and version:find "Open MPI") and "needs Open MPI" or nil

-- Returns what the ranks printed, and the job's exit status.
function mpirun.run(ranks, arguments, environment)
  local launcher = {}
  for word in LAUNCHER:gmatch "%S+" do
    table.insert(launcher, word)
  end
  for _, word in ipairs { "-n", tostring(ranks), "sh", "-c", AS_OWN_HOST, "sh" } do
    table.insert(launcher, word)
  end
  local settings = { NEAP_THREADS = 1, NCCL_SOCKET_IFNAME = "lo", NCCL_IB_DISABLE = 1 }
  for name, value in pairs(environment or {}) do
    settings[name] = value
  end
  return process.run(arguments, settings, launcher)
end

return mpirun
