-- `neap train`, for a checkout with no command installed.
require "neap"
require("neap.tools.cli.flags").try(require "neap.tools.cli.train")
