"""Size limits, above which a call raises or uses a cheaper method. The manual lists them."""

from softlogit.kernels.runtime.resources import get_memory_limit

# The maximum order of a matrix to factorize (512 MiB in float64, and several seconds).
MAX_FACTORIZATION_ORDER = 8192
# The maximum feature count at which an estimator's gradient descent factorizes Böhning's bound by
# default.
MAX_PRECONDITIONED_FEATURES = 2048
# The maximum entry count of a dense copy of a row sample, or of a stack of Gram matrices (1 GiB).
MAX_DENSE_ENTRIES = 2**27
# The maximum entry count of the whitened copy of X that inference and Firth's fit use (2 GiB).
MAX_WHITENED_ENTRIES = 2**28
# The maximum of n_rows * n_columns * min(n_rows, n_columns) for an optional rank computation
# (several seconds).
MAX_RANK_FLOPS = 2**35
# The maximum entry count of the constraint matrix of a linear program (about a minute in HiGHS).
MAX_LINEAR_PROGRAM_ENTRIES = 2**23
# The maximum of n_separated_cells * n_free_directions, where a cell is a (row, class) pair, for
# computing the signs of infinite coefficients.
MAX_CONE_ENTRIES = 2**24
# The maximum of n_separated_cells * n_free_directions * n_contrasts for computing those signs.
MAX_CONE_FLOPS = 2**28
# The maximum of n_classes * n_levels^2 for the categorical columns in a best-subset search (about a
# minute).
MAX_SUBSET_SEARCH_ENTRIES = 2**24
# The maximum of n_rows * n_coefficients^3 for profile-likelihood intervals (about a minute).
MAX_PROFILE_FLOPS = 2**35
# The summary of a Firth fit has profile-likelihood intervals by default if n_coefficients and
# n_rows * n_coefficients^2 are within these two limits (a few seconds).
MAX_DEFAULT_PROFILE_COEFFICIENTS = 64
MAX_DEFAULT_PROFILE_FLOPS = 2**23
# The maximum number of value combinations in a call of `margins`. Each takes one pass over X.
MAX_MARGIN_COMBINATIONS = 10_000
# The maximum entry count of a temporary array with a value for each row and class (32 MiB).
MAX_BLOCK_ENTRIES = 2**22
# The maximum entry count of X for which a float32 copy is cached to speed up passes (4 MiB).
MAX_FLOAT32_COPY_ENTRIES = 2**20
# The maximum entry count of a subsample of X that is copied, or transferred from Dask workers (32
# MiB).
MAX_SUBSAMPLE_COPY_ENTRIES = 2**22
# The maximum entry count of a block that is not checked against the memory limit. It takes 32 KiB
# in float64, which is within any usable limit.
MAX_UNCHECKED_BLOCK_ENTRIES = 2**12


def get_max_matrix_entries() -> int:
    """Return the maximum entry count of an optional matrix.

    In float64, such a matrix takes at most 1/6 of the memory limit.
    """
    return int(min(MAX_FACTORIZATION_ORDER**2, get_memory_limit() / 48))


def get_max_block_entries() -> int:
    """Return `MAX_BLOCK_ENTRIES`, capped so that float64 values take 1/32 of the memory limit."""
    return int(min(MAX_BLOCK_ENTRIES, get_memory_limit() / 256))


def is_within_one_block(n_entries: int) -> bool:
    """Return True if `n_entries` values fit in one block.

    The memory limit is read only if `n_entries` exceeds MAX_UNCHECKED_BLOCK_ENTRIES.
    """
    if n_entries <= MAX_UNCHECKED_BLOCK_ENTRIES:
        return n_entries <= MAX_BLOCK_ENTRIES
    return n_entries <= get_max_block_entries()


def get_max_sample_entries() -> int:
    """Return `MAX_DENSE_ENTRIES`, capped so that float64 values take 1/4 of the memory limit."""
    return int(min(MAX_DENSE_ENTRIES, get_memory_limit() / 32))


def get_max_dual_entries() -> float:
    """Return the maximum of n_rows * n_classes for the primal-dual Newton solver.

    The solver stores four float64 arrays of that size, and may use half of the memory limit.
    """
    return get_memory_limit() / 64
