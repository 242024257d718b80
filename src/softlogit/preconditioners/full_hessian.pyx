"""The Cholesky factor of the full Hessian, from all rows or from a sample."""
from functools import partial

import numpy as np

cimport numpy as cnp
from cython cimport floating
from libc.string cimport memcpy, memset

from softlogit.kernels.linalg.vector_ops cimport center_rows
from softlogit.kernels.runtime.allocation cimport (
    allocate_like, allocate_matrix, allocate_vector, get_double_pointer, get_index_pointer,
)
from softlogit.kernels.runtime.parallel cimport get_data_pointer
from softlogit.kernels.runtime.primitives cimport Index

from softlogit.kernels.hessian.assembly import assemble_hessian, find_max_curvature_class
from softlogit.kernels.linalg.batched_cholesky import factorize_batch, solve_batch
from softlogit.objective.evaluation import compute_pair_grams
from softlogit.preconditioners.sampling import compute_leverage_scales, sample_rows_for_hessian

cnp.import_array()

# A relative jitter of 16 machine epsilons on the diagonal makes collinear columns solvable.
cdef double FLOAT64_JITTER = 2.0**-48
cdef double FLOAT32_JITTER = 2.0**-19


cpdef factorize_with_jitter(cnp.ndarray matrices, int n_threads):
    """Replace each of the stacked `matrices` by its Cholesky factor."""
    cdef double jitter = FLOAT64_JITTER if cnp.PyArray_ITEMSIZE(matrices) == 8 else FLOAT32_JITTER
    factorize_batch(matrices, jitter, n_threads)


def _compute_sampled_grams(W, leverage_scales, features, shard):
    return compute_pair_grams(sample_rows_for_hessian(shard, W, leverage_scales), W, features)


cdef class FullHessian:
    """The factorized Hessian of `problem` at `W`, over the intercept and `features`.

    `features=None` selects all features. `terms` has the indices of the selected rows of W, and a
    solution is 0 on the other rows. `oversampling` is the number of rows to sample for each
    unknown, or None to use all rows. `dtype` overrides the precision of `W` for the factor, and
    `ridge` overrides the problem's ridge strengths.

    The loss is invariant to a shift of all classes, so the `reference` class is fixed at 0. That
    preserves the scale of each entry, whereas an orthonormal basis would lose a class of low
    curvature in the rounding error of the others. `diagonal` has a row for each other class.
    """
    cdef readonly cnp.ndarray terms, diagonal
    cdef readonly Index reference
    cdef object problem, oversampling, features, dtype
    cdef cnp.ndarray term_ridge, cholesky_factor, solve_buffer
    cdef Index n_classes
    cdef int n_threads

    def __init__(self, problem, cnp.ndarray W, oversampling=None, features=None, dtype=None,
                 ridge=None):
        self.problem = problem
        self.oversampling = oversampling
        self.features = features
        self.dtype = dtype
        self.n_classes = problem.targets.n_classes
        self.n_threads = problem.design.n_threads
        self.set_terms(features, W.shape[0] - 1, problem.intercept)
        self.term_ridge = allocate_vector(self.terms.shape[0], cnp.NPY_DOUBLE)
        self.rebuild(W, problem.penalty.ridge if ridge is None else ridge)

    cpdef rebuild(self, cnp.ndarray W, ridge=None):
        """Factorize the Hessian at `W`. With `ridge=None`, the ridge strengths are unchanged."""
        cdef Index K = self.n_classes, n_outputs = W.shape[1], n_terms = self.terms.shape[0], i
        if ridge is not None:
            strengths = get_double_pointer(ridge)
            terms = get_index_pointer(self.terms)
            term_strengths = get_double_pointer(self.term_ridge)
            for i in range(n_terms):
                term_strengths[i] = strengths[terms[i]]
        self.cholesky_factor = None  # This frees the old factor before the build.
        grams = self.compute_grams(W)
        self.reference = find_max_curvature_class(grams, K) if n_outputs > 1 else 0
        # With more than one output, the ridge applies to class-centered coefficients.
        H = assemble_hessian(grams, K, self.reference, self.term_ridge,
                             1.0 / K if n_outputs > 1 else 0, self.n_threads)
        cdef cnp.npy_intp[3] shape = [1, (K - 1) * n_terms, (K - 1) * n_terms]
        cdef cnp.PyArray_Dims dimensions = cnp.PyArray_Dims(&shape[0], 3)
        self.cholesky_factor = cnp.PyArray_Newshape(H, &dimensions, cnp.NPY_CORDER)
        self.store_diagonal()
        factorize_with_jitter(self.cholesky_factor, self.n_threads)

    cdef compute_grams(self, W):
        if self.oversampling is not None:
            scales = compute_leverage_scales(self.problem, W, self.oversampling)
            compute_shard_grams = partial(_compute_sampled_grams, W, scales, self.features)
            return self.problem.sum_over_shards(compute_shard_grams)
        grams = compute_pair_grams(self.problem, W, self.features)
        return grams if self.dtype is None else np.asarray(grams, self.dtype)

    cdef int set_terms(self, features, Index n_features, bint intercept) except -1:
        cdef Index n_selected = n_features if features is None else len(features), i
        self.terms = allocate_vector(n_selected + 1 if intercept else n_selected, cnp.NPY_INTP)
        cdef Index *terms = get_index_pointer(self.terms)
        for i in range(n_selected):
            terms[i] = i if features is None else features[i]
        if intercept:
            terms[n_selected] = n_features
        return 0

    cdef int store_diagonal(self) except -1:
        """Copy the diagonal of `cholesky_factor`, which must not have been factorized yet."""
        cdef cnp.ndarray H = self.cholesky_factor
        cdef Index itemsize = cnp.PyArray_ITEMSIZE(H), i
        if self.diagonal is None or self.diagonal.descr is not H.descr:
            self.diagonal = allocate_matrix(self.n_classes - 1, self.terms.shape[0],
                                            cnp.PyArray_TYPE(H))
            self.solve_buffer = allocate_like(self.diagonal)
        for i in range(H.shape[1]):
            memcpy(self.diagonal.data + i * itemsize, cnp.PyArray_GETPTR3(H, 0, i, i), itemsize)
        return 0

    def __call__(self, cnp.ndarray gradient):
        """Return inv(H) `gradient`. This may overwrite `gradient`."""
        return self.solve(gradient, 1, True)

    def compute_newton_step(self, cnp.ndarray gradient):
        """Return -inv(H) `gradient` in a new array."""
        return self.solve(gradient, -1, False)

    cdef solve(self, cnp.ndarray gradient, double sign, bint may_overwrite):
        cdef cnp.ndarray buffer = self.solve_buffer, term_rows, out
        cdef void *source = get_data_pointer(gradient, buffer.descr)
        cdef Index n_terms = self.terms.shape[0], n_outputs = gradient.shape[1], i
        cdef Index row_bytes = n_outputs * cnp.PyArray_ITEMSIZE(buffer)
        cdef const Index *terms = get_index_pointer(self.terms)
        cdef bint has_all_rows = self.features is None and n_terms == gradient.shape[0]
        if has_all_rows:
            term_rows = gradient if may_overwrite else allocate_like(gradient)
        else:
            term_rows = allocate_matrix(n_terms, n_outputs, cnp.PyArray_TYPE(buffer))
        if cnp.PyArray_ITEMSIZE(buffer) == 4:
            solve_system(self, <float *>source, <float>sign, buffer, term_rows)
        else:
            solve_system(self, <double *>source, sign, buffer, term_rows)
        center_rows(term_rows)
        if has_all_rows:
            return term_rows
        # Only the rows in `terms` are written, because `out` can have millions of rows.
        out = cnp.PyArray_ZEROS(2, gradient.shape, cnp.PyArray_TYPE(buffer), False)
        for i in range(n_terms):
            memcpy(out.data + terms[i] * row_bytes, term_rows.data + i * row_bytes, row_bytes)
        return out


cdef int solve_system(FullHessian hessian, const floating *gradient, floating sign,
                      cnp.ndarray buffer, cnp.ndarray out) except -1:
    """Write `sign` inv(H) `gradient` to `out`, which has a row for each term.

    `buffer` has a row for each non-reference class.
    """
    cdef Index n_terms = buffer.shape[1], n_outputs = out.shape[1], row, k, i
    cdef const Index *terms = get_index_pointer(hessian.terms)
    cdef floating *solution = <floating *>buffer.data
    for row in range(buffer.shape[0]):
        k = row + 1 if n_outputs > 1 and row >= hessian.reference else row
        for i in range(n_terms):
            solution[row * n_terms + i] = sign * gradient[terms[i] * n_outputs + k]
    solve_batch(hessian.cholesky_factor, buffer, hessian.n_threads)
    memset(out.data, 0, out.shape[0] * n_outputs * sizeof(floating))
    for row in range(buffer.shape[0]):
        k = row + 1 if n_outputs > 1 and row >= hessian.reference else row
        for i in range(n_terms):
            (<floating *>out.data)[i * n_outputs + k] = solution[row * n_terms + i]
    return 0
