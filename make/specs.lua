-- Runs busted under the interpreter that runs this file. The `busted` command may name another.
require "busted.runner" { standalone = false }
