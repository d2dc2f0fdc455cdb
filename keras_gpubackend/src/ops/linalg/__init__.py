"""Linear algebra. The factorisations run on the host, through `lapack`."""

# ruff: noqa: F401
from keras_gpubackend.src.ops.linalg.factors import cholesky, lu_factor, qr
from keras_gpubackend.src.ops.linalg.forward import jvp
from keras_gpubackend.src.ops.linalg.norms import norm
from keras_gpubackend.src.ops.linalg.solvers import (
    cholesky_inverse,
    det,
    inv,
    matrix_power,
    slogdet,
    solve,
    solve_triangular,
)
from keras_gpubackend.src.ops.linalg.spectra import eig, eigh, lstsq, matrix_rank, pinv, svd
