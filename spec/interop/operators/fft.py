"""Complex numbers, Fourier transforms and windows."""

from support.adapters import *


def in_one(name: str) -> object:
    return lambda x, n=None, dim=-1, norm=None: neap["fft." + name](x, n=n, dim=from1(dim), norm=norm)


def in_several(name: str) -> object:
    return lambda x, s=None, dim=None, norm=None: neap["fft." + name](x, s=s, dim=from1(dim), norm=norm)


def window(name: str, options: object = dict) -> Op:
    def call(n, *, sym=True, dtype=None, device=None, requires_grad=False, **own):
        terms = [list(own.pop("a"))] if "a" in own else []
        return neap[name + "_window"](n, *terms, periodic=not sym, dtype=dtype, device=device, **options(**own))

    return Op(call, gradients=False)


def stft(x, n_fft, *, return_complex=None, **options):
    spectrum = neap.stft(x, n_fft, **options)
    return torch.view_as_real(spectrum) if return_complex is False else spectrum


FAMILIES = "fft ifft rfft irfft hfft ihfft".split()

ADAPTERS = {
    **same("angle complex conj imag isreal polar real sgn view_as_complex view_as_real"),
    "conj_physical": lambda x: neap.conj(x),
    "H": lambda x: neap.adjoint(x),
    "mH": lambda x: neap.adjoint(x),
    "cfloat": Op(lambda x: neap.to(x, "complex64"), tolerance=1e-6),
    "cdouble": lambda x: neap.to(x, "complex128"),
    **{f"fft.{name}": in_one(name) for name in FAMILIES},
    **{f"fft.{name}{suffix}": in_several(name + suffix) for name in FAMILIES for suffix in "2n"},
    "fft.fftshift": lambda x, dim=None: neap.fft.fftshift(x, dim=from1(dim)),
    "fft.ifftshift": lambda x, dim=None: neap.fft.ifftshift(x, dim=from1(dim)),
    "stft": stft,
    "istft": lambda x, n_fft, **options: neap.istft(x, n_fft, **options),
    **{
        f"signal.windows.{name}": window(name)
        for name in "bartlett blackman cosine gaussian general_cosine hamming hann kaiser nuttall".split()
    },
    "signal.windows.general_hamming": window("hamming", lambda alpha=0.54: {"alpha": alpha, "beta": 1 - alpha}),
    "signal.windows.exponential": window(
        "exponential", lambda center=None, tau=1.0: {"center": None if center is None else center + 1, "tau": tau}
    ),
}

LEFT_OUT = {
    "there is no complex32": "chalf",
    "a conjugate or a negation is never left pending": "resolve_conj resolve_neg",
}
