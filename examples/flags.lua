-- Command-line flags and one-line errors, for the examples: the neap command's own.
require "neap"

return require "neap.tools.cli.flags"
