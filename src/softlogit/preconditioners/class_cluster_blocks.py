"""A preconditioner with one matrix for each class, and for each cluster of confusable classes.

Near separation, classes that overlap are strongly coupled to each other and weakly to the rest. A
joint move of such classes then has far less curvature than their diagonal blocks imply. So the
classes are clustered, and inv(M) = sum_c b_c inv(H_c) b_c', which is an additive Schwarz method.
Here b_c moves cluster c relative to the other classes, p_c is the probability of cluster c, and
H_c = X' diag(s p_c (1 - p_c)) X + ridge |b_c|^2.

Each H_c is computed from a sample of rows. The inclusion probability of a row is proportional to
its weight times x' inv(H_c) x for the previous H_c. A few random probes estimate that quantity, as
in the sparsifiers of Spielman and Srivastava.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from softlogit.array_types import FloatArray
from softlogit.cost_model import CLUSTER_OVERSAMPLING, N_PROBES, PRODUCT_OVERSAMPLING
from softlogit.kernels.hessian.gram import compute_pair_totals
from softlogit.kernels.linalg.inverse_factors import invert_factors, multiply_by_inverses
from softlogit.kernels.linalg.matrix_product import multiply_matrices
from softlogit.objective.dual import compute_dual_probabilities
from softlogit.objective.hessian import get_class_pairs
from softlogit.objective.problem import Problem, compute_logits
from softlogit.preconditioners.full_hessian import factorize_with_jitter
from softlogit.preconditioners.protocol import Preconditioner
from softlogit.preconditioners.sampling import compute_grouped_grams, generate_quasi_random

# The limit on `condition_estimate` for float32 factors, whose jitter is then a tenth of the
# minimum curvature.
MAX_FLOAT32_CONDITION = 5e4
# The minimum curvature of a cluster for float32 factors. A smaller one could underflow.
MIN_FLOAT32_CURVATURE = 1e-15
# The sampled fraction of the rows at or above which Hessian products use all rows instead.
MAX_SAMPLE_FRACTION = 0.8


def cluster_classes(affinities: FloatArray) -> FloatArray:
    """Return the 0/1 membership matrix of the average-linkage clusters of the K x K `affinities`.

    It has a row for each class, and a column for each single class and each larger cluster.
    """
    memberships = list(np.eye(len(affinities)))
    if len(memberships) == 2:
        return memberships[1][:, None]
    distances = squareform(affinities.max() - affinities, checks=False)
    # The last cluster has all classes, and the one before it is the complement of another cluster.
    for first_cluster, second_cluster, *_ in linkage(distances, "average")[:-2]:
        memberships.append(memberships[int(first_cluster)] + memberships[int(second_cluster)])
    return np.transpose(memberships)


class ClusterBlockPreconditioner(Preconditioner):
    """An additive Schwarz preconditioner with one block H_c for each class and each cluster.

    `problem` is a dual problem: its offsets hold the logits, so `W` is 0. `variances` estimates
    x' inv(H_c) x for each row and cluster. `condition_estimate` is the maximum of H_jj inv(H)_jj
    over all blocks H.
    """

    def __init__(self, problem: Problem, W: FloatArray) -> None:
        self.n_terms = problem.design.n_features + problem.intercept
        self.n_threads = problem.n_threads
        n_classes = problem.targets.n_classes
        affinities = np.zeros((n_classes, n_classes))
        affinities[get_class_pairs(n_classes)] = compute_pair_totals(
            compute_dual_probabilities(problem), problem.targets.weights, self.n_threads
        ).ravel()
        affinities += affinities.T
        memberships = cluster_classes(affinities)
        self.memberships = memberships
        self.directions = (
            memberships - memberships.mean(axis=0) if problem.n_outputs > 1 else np.eye(1)
        )
        """The direction b_c in class space of each cluster c, as the columns of a matrix."""
        self.rng = np.random.default_rng(0)

        # The first build assumes equal variances for all rows, and estimates them for the second.
        curvatures = np.einsum("kc,kc->c", affinities @ memberships, 1 - memberships) + 1e-300
        self.variances = np.tile(self.n_terms / 3 / curvatures, (problem.design.n_rows, 1))
        for _ in range(2):
            self.condition_estimate = 1.0 if curvatures.min() > MIN_FLOAT32_CURVATURE else math.inf
            self.rebuild(problem, W)

    def rebuild(self, problem: Problem, W: FloatArray) -> None:
        self.cholesky_factors: FloatArray = np.empty(0)  # This frees the old factors first.
        dtype = np.float32 if self.condition_estimate < MAX_FLOAT32_CONDITION else np.float64
        grams = self._compute_sampled_grams(problem, dtype)
        is_in_float32_range = grams[:, -1, -1].min() > MIN_FLOAT32_CURVATURE
        squared_norms = (self.directions**2).sum(axis=0)
        np.einsum("cii->ci", grams)[...] += np.outer(squared_norms, problem.ridge)
        self.cholesky_factors = grams[:, : self.n_terms, : self.n_terms]
        diagonals = np.einsum("cii->ci", self.cholesky_factors).copy()
        factorize_with_jitter(self.cholesky_factors, self.n_threads)
        invert_factors(self.cholesky_factors, self.n_threads)

        probes = self._draw_probes(problem.shape[0])
        amplifications = np.square(probes[: self.n_terms]).mean(axis=2) * diagonals.T
        self.condition_estimate = float(amplifications.max()) if is_in_float32_range else math.inf
        self._update_variances(problem, probes)

    def __call__(self, gradient: FloatArray) -> FloatArray:
        terms = gradient[: self.n_terms]
        directions = self.directions.T.astype(np.result_type(gradient, self.cholesky_factors))
        cluster_vectors = (directions @ terms.T).astype(self.cholesky_factors.dtype, copy=False)
        multiply_by_inverses(self.cholesky_factors, cluster_vectors, self.n_threads)
        np.matmul(cluster_vectors.T, directions, out=terms)
        return gradient

    def sample_hessian_rows(self, problem: Problem) -> Problem:
        """Return a reweighted sample of `problem` whose Hessian approximates that of all rows."""
        leverages = [
            np.einsum("nc,nc->n", curvatures, self.variances[rows])
            for rows, curvatures in self._iter_curvatures(problem)
        ]
        probabilities = np.minimum(PRODUCT_OVERSAMPLING * np.concatenate(leverages), 1)
        n_rows = len(probabilities)
        rows = np.flatnonzero(probabilities > generate_quasi_random(0, n_rows, probabilities.dtype))
        if not 0 < len(rows) < MAX_SAMPLE_FRACTION * n_rows:
            return problem
        sample = problem.take_rows(rows)
        weights = sample.targets.get_row_weights(len(rows)) / probabilities[rows]
        return replace(sample, targets=replace(sample.targets, weights=weights))

    def _iter_curvatures(self, problem: Problem) -> Iterator[tuple[slice, FloatArray]]:
        """Yield the slice of each block of rows, and s p_c (1 - p_c) for its rows and clusters."""
        for rows, block in problem.iter_row_blocks(self.memberships.shape[1]):
            P = compute_dual_probabilities(block)
            curvatures = multiply_matrices(P, self.memberships, self.n_threads)
            if block.targets.weights is not None:
                curvatures *= block.targets.weights[:, None]
            curvatures *= multiply_matrices(P, 1 - self.memberships, self.n_threads)
            yield rows, curvatures

    def _compute_sampled_grams(self, problem: Problem, dtype: type[np.floating]) -> FloatArray:
        samples = []
        for rows, curvatures in self._iter_curvatures(problem):
            probabilities = np.minimum(CLUSTER_OVERSAMPLING * curvatures * self.variances[rows], 1)
            draws = generate_quasi_random(rows.start, len(probabilities), probabilities.dtype)
            sample_indices = np.nonzero(probabilities > draws[:, None])
            weights = (curvatures[sample_indices] / probabilities[sample_indices]).astype(dtype)
            samples.append((rows.start + sample_indices[0], sample_indices[1], weights))
        return compute_grouped_grams(problem.design, samples, self.memberships.shape[1])

    def _draw_probes(self, n_coef_rows: int) -> FloatArray:
        """Return probes of covariance inv(H_c), with shape (`n_coef_rows`, clusters, N_PROBES).

        With H_c = L L' and a vector r of random signs, a probe is inv(L') r.
        """
        factors = self.cholesky_factors
        signs = self.rng.choice([-1, 1], (self.n_terms, N_PROBES)).astype(factors.dtype)
        probes = np.zeros((n_coef_rows, len(factors), N_PROBES))
        for probe_index in range(N_PROBES):
            vectors = np.tile(signs[:, probe_index], (len(factors), 1))
            multiply_by_inverses(factors, vectors, self.n_threads, is_square_root=True)
            probes[: self.n_terms, :, probe_index] = vectors.T
        return probes

    def _update_variances(self, problem: Problem, probes: FloatArray) -> None:
        probe_matrix = probes.reshape(len(probes), -1)
        dtype = self.cholesky_factors.dtype.type
        for rows, block in problem.iter_row_blocks(probe_matrix.shape[1]):
            products = compute_logits(block.design, probe_matrix, dtype)
            products = products.reshape(-1, *probes.shape[1:])
            self.variances[rows] = np.einsum("ncp,ncp->nc", products, products) / N_PROBES
