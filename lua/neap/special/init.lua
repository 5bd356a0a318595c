-- Special functions, by the names of torch.special. They are read on first use.
local later = require "neap.base.later"

local NAMES = [[
  gamma gammaln multigammaln digamma polygamma zeta betaln gammainc gammaincc betainc
  erfcx erfinv ndtr log_ndtr ndtri sinc entr xlog1py
  bessel_j0 bessel_j1 bessel_y0 bessel_y1 i0 i0e i1 i1e spherical_bessel_j0 airy_ai
  modified_bessel_k0 modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1
  chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
  shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u
  shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w
  hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p
]]

return later({}, "neap.special.functions", NAMES) --[[@as neap.special]]
