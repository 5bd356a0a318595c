"""Linear algebra, diagonals and block matrices."""

from support.adapters import *

linalg = neap.linalg


def placed(name: str, dim1: int, dim2: int):
    def adapter(*arguments, **options):
        count = 2 if name == "diagonal_scatter" else 1
        given = {"offset": 0, "dim1": dim1, "dim2": dim2, **dict(zip(("offset", "dim1", "dim2"), arguments[count:])), **options}
        return neap[name](*arguments[:count], offset=given["offset"], dim1=from1(given["dim1"]), dim2=from1(given["dim2"]))

    return adapter


def pivoting(name: str):
    return lambda a, pivot=True, get_infos=False: needs(pivot, "no pivoting") or lacks(get_infos=get_infos) or linalg[name](a)


def ranked(name: str):
    def adapter(a, atol=None, rtol=None, hermitian=False, tol=None, rcond=None):
        return linalg[name](a, atol=atol if tol is None else tol, rtol=rtol if rcond is None else rcond, hermitian=hermitian)

    return adapter


def norm(name: str):
    def adapter(x, ord=None, dim=None, keepdim=False, dtype=None):
        return linalg[name](x, None if dim in ((), []) else from1(dim), ord=ord, keepdim=keepdim, dtype=dtype)

    return adapter


def old_svd(a, some=True, compute_uv=True):
    u, s, vh = linalg.svd(a, full_matrices=not some)
    return u, s, vh.mH


def old_triangular_solve(b, a, upper=True, transpose=False, unitriangular=False):
    return linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)


def without_phases(results, *_, **__):
    """The values, the sizes of the vectors' elements, and the product, which sees the phases of pairs."""
    u, s, vh = results
    u, vh = u[..., : s.size(-1)], vh[..., : s.size(-1), :]
    return s, u.abs(), vh.abs(), u @ vh


def in_order(results, *_, **__):
    """Eigenvalues come in any order, and eigenvectors with any phase."""
    values, *vectors = results if isinstance(results, tuple) else (results,)
    order = (values.real + 0.01 * values.imag).argsort(-1)
    return values.gather(-1, order), *(v.abs().gather(-1, order.unsqueeze(-2).expand(v.shape)) for v in vectors)


def triangle(a, upper):
    return a.triu() if upper else a.tril()


def symmetric(adapter, **options):
    return Op(adapter, view=lambda results, *_, **__: (results[0], results[1].abs()), **options)


ADAPTERS = {
    **same("kron trace block_diag"),
    **same("det slogdet inv svdvals matrix_power matrix_sqrth polar multi_dot householder_product", "linalg.", "linalg."),
    **same("logdet matrix_exp lu_unpack", "", "linalg."),
    "diagonal": placed("diagonal", 0, 1),
    "linalg.diagonal": placed("diagonal", -2, -1),
    "diag_embed": placed("diag_embed", -2, -1),
    "diagonal_scatter": placed("diagonal_scatter", 0, 1),
    "diag": lambda x, diagonal=0: neap.diag(x, diagonal=diagonal),
    "diagflat": lambda x, offset=0: neap.diag(x.flatten(), diagonal=offset),
    "linalg.solve": linalg.solve,
    "linalg.solve_triangular": linalg.solve_triangular,
    "triangular_solve": Op(old_triangular_solve, view=first),
    "linalg.lu": pivoting("lu"),
    "linalg.lu_factor": pivoting("lu_factor"),
    "lu": pivoting("lu_factor"),
    "linalg.lu_solve": linalg.lu_solve,
    "lu_solve": lambda b, lu, pivots: linalg.lu_solve(lu, pivots, b),
    # PyTorch's complex gradient has a part that no Hermitian change can meet.
    "linalg.cholesky": Op(linalg.cholesky, reference=lambda a, upper: torch.linalg.cholesky((a + a.mH) / 2, upper=upper)),
    # PyTorch gives a gradient to the triangle that these two do not read.
    "cholesky_solve": Op(
        linalg.cholesky_solve, reference=lambda b, a, upper=False: torch.cholesky_solve(b, triangle(a, upper), upper)
    ),
    "cholesky_inverse": Op(
        linalg.cholesky_inverse, reference=lambda a, upper=False: torch.cholesky_inverse(triangle(a, upper), upper)
    ),
    "linalg.ldl_factor": linalg.ldl_factor,
    "linalg.ldl_solve": linalg.ldl_solve,
    "linalg.qr": linalg.qr,
    "geqrf": linalg.geqrf,
    "ormqr": linalg.ormqr,
    "linalg.svd": Op(linalg.svd, view=without_phases),
    "svd": Op(old_svd, view=lambda results, *_, **__: without_phases((*results[:2], results[2].mH))),
    "linalg.eigh": symmetric(linalg.eigh),
    "linalg.eigvalsh": linalg.eigvalsh,
    "linalg.eig": Op(linalg.eig, view=in_order),
    "linalg.eigvals": Op(linalg.eigvals, view=in_order),
    "linalg.pinv": ranked("pinv"),
    "linalg.pinv/singular": lambda a, b: linalg.pinv(a @ b.mT),
    "pinverse": linalg.pinv,
    "linalg.matrix_rank": ranked("matrix_rank"),
    "linalg.lstsq": Op(linalg.lstsq, view=first),
    "linalg.lstsq/grad_oriented": Op(lambda a, b, driver: linalg.lstsq(a, b, driver=driver), view=first),
    "linalg.vector_norm": norm("vector_norm"),
    "linalg.matrix_norm": norm("matrix_norm"),
    "linalg.norm": norm("norm"),
    "linalg.cond": linalg.cond,
    "linalg.tensorinv": linalg.tensorinv,
    "linalg.tensorsolve": lambda a, b, dims=None: linalg.tensorsolve(a, b, dims=from1(dims)),
    "linalg.vander": linalg.vander,
    "linalg.vecdot": lambda a, b, dim=-1: linalg.vecdot(a, b, from1(dim)),
    "linalg.cross": lambda a, b, dim=-1: linalg.cross(a, b, from1(dim)),
    "cross": lambda a, b, dim=None: linalg.cross(a, b, from1(list(a.shape).index(3) if dim is None else dim)),
    "svd_lowrank": Op(
        lambda a, b, q, M=None: lacks(M=M) or linalg.svd_lowrank(a @ b.mT, q=q),
        view=lambda results, *_, **__: results[0] * results[1].unsqueeze(-2) @ results[2].mH,
    ),
    "pca_lowrank": Op(
        lambda a, b, q, center: linalg.pca_lowrank(a @ b.mT, q=q, center=center),
        view=lambda results, *_, **__: results[0] * results[1].unsqueeze(-2) @ results[2].mH,
    ),
}

LEFT_OUT = {
    "a form that returns LAPACK's info, which neap always checks": (
        "linalg.cholesky_ex linalg.inv_ex linalg.ldl_factor_ex linalg.lu_factor_ex linalg.solve_ex"
    ),
}
