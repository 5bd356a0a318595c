"""Sparse matrices. Only dense tensors cross, so each adapter makes its matrix from indices and values."""

from support.adapters import *


def parts(a: torch.Tensor) -> dict:
    return {"s": a.crow_indices() + 1, "i": a.col_indices() + 1, "v": a.values(), "size": list(a.shape)}


def dense(result: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
    return result.to_dense()


MATRIX = "neap.sparse_csr_tensor(s, i, v, size)"


def sampled_addmm(x, a, b, alpha=1, beta=1):
    needs(x.ndim == 2, "a batch of sparse matrices")
    code = f"neap.sparse.sampled_addmm({MATRIX}, a, b, {{ alpha = alpha, beta = beta }}):to_dense()"
    return lua(code, a=a, b=b, alpha=alpha, beta=beta, **parts(x))


ADAPTERS = {
    "to_sparse": Op(
        lambda x, sparse_dim=2: needs(x.ndim == sparse_dim == 2, "not a sparse matrix")
        or lua("x:to_sparse():to_dense()", x=x),
        view=dense,
        compiles=False,
    ),
    "sparse.mm": Op(
        lambda a, b, reduce: lua(f"neap.sparse.mm({MATRIX}, b, {{ reduce = how }})", b=b, how=reduce, **parts(a)),
        compiles=False,
    ),
    "sparse.sampled_addmm": Op(sampled_addmm, view=dense, compiles=False),
}
