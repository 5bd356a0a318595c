-- Fourier transforms, by the names of torch.fft. They are read on first use.
local later = require "neap.base.later"

local NAMES = [[
  fft fft2 fftn ifft ifft2 ifftn rfft rfft2 rfftn irfft irfft2 irfftn
  hfft hfft2 hfftn ihfft ihfft2 ihfftn fftshift ifftshift fftfreq rfftfreq
]]

return later({}, "neap.fft.transforms", NAMES) --[[@as neap.fft]]
