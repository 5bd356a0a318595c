-- Reads from the environment how many ranks were started with this process.
local system = require "neap.base.system"

local FIRST_SPECIAL_STEP = 0xfffffff0 -- Slurm's numbers for a batch script and for salloc's shell

---@param name string
---@return integer?
local function number(name) return tonumber(os.getenv(name)) end

---Whether Slurm's variables are those of a shell, which started this process and no others. A job
---that such a shell starts with srun inherits SLURM_PTY_PORT, so that alone does not tell.
---@return boolean
local function is_from_shell()
  if (number "SLURM_STEP_ID" or 0) >= FIRST_SPECIAL_STEP then return true end
  if not os.getenv "SLURM_PTY_PORT" or (number "SLURM_PROCID" or 0) > 0 then return false end
  local task = number "SLURM_TASK_PID"
  if task == system.process_id() then return false end
  -- A script stands between. It is one rank's if it has no terminal, and has a way to the others.
  local input = task and system.link_target(("/proc/%d/fd/0"):format(task))
  return not input
    or input:find "^/dev/pts/" ~= nil
    or not (number "PMIX_RANK" or number "PMI_SIZE")
end

---Open MPI's mpirun comes first, then MPICH's, then srun. A lone task of the last two is no job,
---since clusters start every program that way.
---@return integer? size
return function()
  local size = number "OMPI_COMM_WORLD_SIZE"
  if size then return size end
  if not number "MPI_LOCALNRANKS" and is_from_shell() then return nil end
  size = number "PMI_SIZE" or number "SLURM_STEP_NUM_TASKS"
  return size ~= 1 and size or nil
end
