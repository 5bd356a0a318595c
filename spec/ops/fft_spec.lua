local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local fft = neap.fft

local function close(wanted, got)
  if not got:is_complex() then return expect.close(wanted, got) end
  expect.close(wanted:to("complex128"):view_as_real(), got:view_as_real())
end

-- The transform by its definition, at some frequencies or at all.
local function defined(x, dim, frequencies)
  local n, exact = x:size(dim), { dtype = "float64", device = x.device }
  local j = neap.arange(0, n - 1, exact)
  local angles = j:outer(frequencies or j) % n * (-2 * math.pi / n)
  local matrix = neap.polar(angles:ones_like(), angles)
  return x:to("complex128"):transpose(dim, -1):matmul(matrix):transpose(dim, -1)
end

on_devices("fft", function(device)
  local function random(dtype, ...) return neap.randn({ ... }, { dtype = dtype, device = device }) end

  -- Every radix, chirps, and whole and partial vectors of lines, of columns and of rows.
  for _, n in ipairs { 1, 2, 3, 8, 14, 15, 22, 64, 101, 103, 206, 360 } do
    it("follows its definition at length " .. n, function()
      for lines, dtype in pairs { [1] = "complex64", [3] = "complex128", [19] = "complex64" } do
        local z, half = random(dtype, lines, n), math.floor(n / 2) + 1
        local x = z:real()
        local whole, of_real = defined(neap.cat { z, x }, 2):chunk(2)
        local halved = of_real:narrow(2, 1, half)
        close(whole, fft.fft(z))
        close(z, fft.ifft(whole:to(dtype)))
        close(whole:t(), fft.fft(z:t():clone(), { dim = 1 }))
        close(of_real, fft.fft(x))
        close(defined(of_real, 1):conj(), fft.ifft2(x, { norm = "forward" }))
        close(halved, fft.rfft(x))
        close(halved:conj() / n, fft.ihfft(x))
        close(x, fft.irfft(halved:to(dtype), { n = n }))
        close(x * n, fft.hfft(halved:conj():to(dtype), { n = n }))
      end
    end)
  end

  it("takes long lines, of a prime length too", function()
    for _, n in ipairs { 4096, 40000, 20011 } do
      local x, at = random("float64", n), neap.tensor({ 1, 2, 78, 2049 }, { device = device })
      local wanted = defined(x, 1, at:to "float64" - 1)
      close(wanted, fft.rfft(x)[at:to "int64"])
      close(wanted, fft.fft(x:to "complex64")[at:to "int64"])
      close(x, fft.irfft(fft.rfft(x), { n = n }))
    end
  end)

  it("works in any dimensions, also under compile", function()
    local z = random("complex128", 3, 4, 5, 6, 2)
    for _, dims in ipairs { { 2 }, { 3, 2 }, { 4, 1 }, { 1, 3, 5 }, { 1, 2, 3, 5, 4 } } do
      local function transforms(a)
        local x, options = a:real(), { dim = dims }
        local sizes = {}
        for i, dim in ipairs(dims) do
          sizes[i] = a:size(dim)
        end
        local back = fft.irfftn(fft.rfftn(x, options), { dim = dims, s = sizes })
        return fft.fftn(a, options), fft.fftn(x, options), back
      end
      local wanted, of_real, compiled = z, z:real(), neap.compile(transforms)
      for _, dim in ipairs(dims) do
        wanted, of_real = defined(wanted, dim), defined(of_real, dim)
      end
      for _, fn in ipairs { transforms, compiled, compiled, compiled } do
        local a, b, back = fn(z)
        close(wanted, a)
        close(of_real, b)
        close(z:real(), back)
      end
    end
  end)

  it("ignores what breaks the symmetry of a half spectrum", function()
    local z = random("complex128", 3, 4, 5)
    local weights = neap.tensor({ 1, 2, 2, 2, 1 }, { device = device })
    close(fft.ifftn(z * weights, { s = { 3, 4, 8 } }):real(), fft.irfftn(z))
  end)

  it("pads, cuts, scales and promotes", function()
    local x = random("float32", 2, 6)
    close(defined(x:pad(2, 0, 3), 2) / 3, fft.fft(x, { n = 9, norm = "ortho" }))
    close(
      defined(defined(x:narrow(2, 1, 4), 2), 1) / 8,
      fft.fft2(x, { s = { -1, 4 }, norm = "forward" })
    )
    assert.equal("complex64", fft.rfft(x:to "bfloat16").dtype)
    assert.equal("complex64", fft.fft(x:to "int32").dtype)
    assert.same({ 0, 4 }, fft.rfft(x:narrow(1, 1, 0)).shape)
    local unaligned = x:flatten():narrow(1, 2, 8)
    close(defined(unaligned, 1), fft.fft(unaligned))
  end)

  it("can be differentiated twice", function()
    for name, dtype in pairs {
      fftn = "float64",
      ifftn = "complex128",
      rfftn = "float64",
      ihfftn = "float64",
      irfftn = "complex128",
      hfftn = "complex128",
    } do
      for length = 3, 4 do
        local function transform(x) return fft[name](x, { s = { 2, length }, norm = "ortho" }) end
        neap.gradcheck(transform, { random(dtype, 2, 3) })
        neap.gradcheck(
          function(x)
            return neap.gradients(transform(x):norm { p = 3 }, { x }, { create_graph = true })[1]
          end,
          { random(dtype, 2, 3) }
        )
      end
    end
  end)

  it("gives frequencies, and shifts them", function()
    local frequencies = fft.fftfreq(5, { d = 0.1, device = device })
    expect.close({ 0, 2, 4, -4, -2 }, frequencies)
    expect.close({ -4, -2, 0, 2, 4 }, fft.fftshift(frequencies))
    expect.close(frequencies, fft.ifftshift(fft.fftshift(frequencies)))
    expect.close({ 0, 0.25, 0.5 }, fft.rfftfreq(4, { device = device }))
  end)

  it("has windows", function()
    local function symmetric(more)
      more.periodic, more.device = false, device
      return more
    end
    expect.close({ 0, 0.5, 1, 0.5 }, neap.hann_window(4, { device = device }))
    expect.close({ 0.08, 1, 0.08 }, neap.hamming_window(3, symmetric {}))
    expect.close({ 0, 0.34, 1, 0.34, 0 }, neap.blackman_window(5, symmetric {}))
    expect.close({ 3.628e-4, 1, 3.628e-4 }, neap.nuttall_window(3, symmetric {}))
    expect.close({ 1, 3, 1 }, neap.general_cosine_window(3, { 2, 1 }, symmetric {}))
    expect.close({ 0, 0.5, 1, 0.5, 0 }, neap.bartlett_window(5, symmetric {}))
    expect.close({ 0.5, 1, 0.5 }, neap.cosine_window(3, symmetric {}))
    expect.close(
      { 1, math.exp(-0.5) },
      neap.exponential_window(2, symmetric { center = 1, tau = 2 })
    )
    expect.close(
      { math.exp(-2), 1, math.exp(-2) },
      neap.gaussian_window(3, symmetric { std = 0.5 })
    )
    expect.close({ 0.78984831, 1, 0.78984831 }, neap.kaiser_window(3, symmetric { beta = 1 }))
    assert.same({ 1 }, neap.hann_window(1):totable())
  end)

  it("recovers samples from their short-time transform", function()
    local window = neap.hamming_window(12, { dtype = "float64", device = device })
    for _, x in ipairs { random("float64", 2, 3, 50), random("complex128", 50) } do
      local function round_trip(samples)
        local options = { window = window, win_length = 12, hop_length = 5, normalized = true }
        local spectrum = samples:stft(16, options)
        options.length, options.return_complex = 50, samples:is_complex()
        return spectrum:istft(16, options)
      end
      close(x, round_trip(x))
      close(x, neap.compile(round_trip)(x))
    end
    local options = { window = neap.hann_window(8, { device = device }), center = false }
    expect.error(
      function() random("float32", 40):stft(8, options):istft(8, options) end,
      "uncovered"
    )
  end)

  it("names what is wrong", function()
    local x = random("float32", 2, 4)
    expect.error(function() fft.fft(x, { dim = 0 }) end, "fft.fft:", "counts from 1")
    expect.error(function() fft.fftn(x, { dim = { 1, -2 } }) end, "listed twice")
    expect.error(function() fft.fftn(x, { dim = { 1 }, s = { 2, 2 } }) end, "2 sizes for 1")
    expect.error(function() fft.ifft(x, { norm = "none" }) end, "norm is 'none'")
    expect.error(function() fft.rfft(x:to "complex64") end, "fft.rfft:", "x is complex64")
    expect.error(function() fft.irfft(x:narrow(2, 1, 1)) end, "0 points")
    expect.error(function() x:stft(8, { center = false }) end, "only 4 samples")
    expect.error(
      function() x:stft(4, { window = x[1]:narrow(1, 1, 3) }) end,
      "the window has shape [3]"
    )
    expect.error(function() x:istft(4) end, "needs a complex")
  end)
end)
