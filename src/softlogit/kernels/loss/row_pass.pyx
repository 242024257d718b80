"""The base class of the passes over the rows of X, for any storage layout.

For each tile of rows, a pass computes the logits X W, applies the softmax to get the row outputs R
(such as probabilities or residuals), and adds X' R to the sums. W and the sums have shape
(n_features + 1, n_outputs), with the intercept last. `n_outputs` is the number of classes, or 1
for a binary problem whose first class has logit 0. With a sigmoid kind of output, each column of W
is an independent binary model, and `n_outputs` is the number of labels.
"""
cimport numpy as cnp
from libc.string cimport memcmp, memset

from softlogit.kernels.runtime cimport primitives
from softlogit.kernels.runtime.allocation cimport (
    allocate_zero_vector,
    get_double_pointer,
    get_index_pointer,
)
from softlogit.kernels.runtime.parallel cimport get_data_pointer, get_partition_start, round_up
from softlogit.kernels.runtime.primitives cimport Buffer, PrefetchRange, Window

cnp.import_array()

cdef dict OUTPUT_KINDS = {
    "logit": primitives.LOGIT,
    "argmax": primitives.ARGMAX,
    "probability": primitives.PROBABILITY,
    "log_probability": primitives.LOG_PROBABILITY,
    "residual": primitives.RESIDUAL,
    "curvature": primitives.CURVATURE,
    "leverage": primitives.LEVERAGE,
    "hessian_product": primitives.HESSIAN_PRODUCT,
    "sigmoid": primitives.SIGMOID,
    "sigmoid_residual": primitives.SIGMOID_RESIDUAL,
    "sigmoid_curvature": primitives.SIGMOID_CURVATURE,
}


cdef DenseView create_view(array):
    return None if array is None else DenseView(array)


cdef bint is_zero(const char *data, Index n_bytes) noexcept:
    return not data[0] and not memcmp(data, data + 1, n_bytes - 1)


cdef class TargetsView:
    """Views of the per-row data other than X: labels or soft targets, weights and offsets."""

    def __init__(self, n_classes, labels=None, targets=None, weights=None, offset=None,
                 smoothing=0.0):
        self.n_classes = n_classes
        self.smoothing = smoothing
        self.labels = create_view(labels)
        self.targets = create_view(targets)
        self.weights = create_view(weights)
        self.offset = create_view(offset)


cdef class LabelsView(TargetsView):
    """A view of the `columns` of a 0/1 matrix, from the row `first_row` on.

    The matrix is the CSC pattern (`starts`, `rows`) of its ones, with sorted indices.
    `class_weights` has shape (len(columns), 2), and multiplies the `weights` of the zeros and ones.
    """

    def __init__(self, starts, rows, columns, class_weights, weights, Index first_row):
        if class_weights.shape != (len(columns), 2):
            raise ValueError(
                f"class_weights must have shape {(len(columns), 2)}; got {class_weights.shape}."
            )
        TargetsView.__init__(self, len(columns), weights=weights)
        self.starts = <int64_t *>get_data_pointer(starts, "i8")
        self.rows = <int32_t *>get_data_pointer(rows, "i4")
        self.columns = get_index_pointer(columns)
        self.class_weights = get_double_pointer(class_weights)
        self.first_row = first_row
        self.owners = starts, rows, columns, class_weights

    cdef LabelCursor find_cursor(self, Index label, Index row) noexcept nogil:
        """Return the cursor of `label` at the row index `row` of the whole matrix."""
        cdef LabelCursor cursor
        cdef Index low = self.starts[self.columns[label]]
        cdef Index high = self.starts[self.columns[label] + 1]
        cdef Index middle
        cursor.end = self.rows + high
        while low < high and row:
            middle = (low + high) // 2
            if self.rows[middle] < row:
                low = middle + 1
            else:
                high = middle
        cursor.next_row = self.rows + low
        cursor.class_weights[0] = self.class_weights[2 * label]
        cursor.class_weights[1] = self.class_weights[2 * label + 1]
        return cursor


cdef class RowPass(Job):
    """A pass over tiles of rows.

    A subclass implements `compute_logits` and `accumulate_sums` for its layout of X. It also sets
    `n_rows`, `tile_rows` and `stride`, the number of elements between two classes of a tile.
    """

    cdef int set_arguments(self, TargetsView targets_view, output_kind, W, V, row_outputs, sums,
                           squares) except -1:
        cdef cnp.ndarray coef = W
        dtype = coef.descr
        self.targets_view = targets_view
        self.output_kind = OUTPUT_KINDS[output_kind]
        self.n_features = coef.shape[0] - 1
        self.n_outputs = coef.shape[1]
        self.n_tile_outputs = self.n_outputs
        self.reads_labels = self.output_kind > primitives.SIGMOID
        if self.output_kind >= primitives.SIGMOID and (
            targets_view.n_classes != self.n_outputs
            or (self.reads_labels and not isinstance(targets_view, LabelsView))
        ):
            raise TypeError(
                f"targets_view must have one label for each of the {self.n_outputs} columns of W "
                f"if output_kind={output_kind!r}; got a {type(targets_view).__name__} with "
                f"n_classes={targets_view.n_classes}."
            )
        self.W = <char *>get_data_pointer(W)
        self.V = <char *>get_data_pointer(V, dtype)
        self.sums = <char *>get_data_pointer(sums, dtype)
        self.squares = <char *>get_data_pointer(squares, dtype)
        self.row_outputs = <char *>get_data_pointer(row_outputs, dtype)
        self.n_output_columns = 0 if row_outputs is None else (<cnp.ndarray>row_outputs).shape[1]
        # In the passes of the dual problem, W is 0 and the offset holds the logits.
        self.is_W_zero = (
            targets_view.offset is not None and sums is not None
            and self.output_kind != primitives.RESIDUAL
            and is_zero(self.W, cnp.PyArray_NBYTES(coef))
        )
        return 0

    cdef tuple run_pass(self):
        """Run the pass, and return the loss and the minimum of u - p'u, where u = X V.

        If the pass reads labels, the loss is an array with an entry for each label.
        """
        cdef Index class_bytes = self.stride * self.itemsize
        cdef Index tile_bytes = (
            (self.targets_view.n_classes - self.n_outputs + self.n_tile_outputs) * class_bytes
        )
        cdef Index intercept_start = self.n_features * self.n_outputs
        cdef Index k
        cdef int partition
        cdef double total, loss = 0, min_change = 0
        cdef Tile *tile
        self.tile_offset = self.reserve_scratch(sizeof(Tile))
        self.intercept_sums_offset = self.reserve_scratch(self.n_outputs * 8)
        self.labels_offset = self.reserve_scratch(class_bytes)
        self.weights_offset = self.reserve_scratch(class_bytes)
        self.z_offset = self.reserve_scratch(tile_bytes)
        self.u_offset = self.reserve_scratch(tile_bytes if self.V else 0)
        self.logit_shift_offset = (
            self.reserve_scratch(0 if self.targets_view.offset is None else tile_bytes)
        )
        self.targets_offset = (
            self.reserve_scratch(0 if self.targets_view.targets is None else tile_bytes)
        )
        if self.reads_labels:
            self.cursors_offset = self.reserve_scratch(self.n_tile_outputs * sizeof(LabelCursor))
            self.losses_offset = self.reserve_scratch(self.n_outputs * 8)
        self.has_finish_phase = self.sums != NULL
        self.run()

        for partition in range(self.n_partitions):
            tile = <Tile *>(self.get_scratch(partition) + self.tile_offset)
            loss += tile.loss
            min_change = min(min_change, tile.min_change)
        cdef double *totals = <double *>(self.get_scratch(0) + self.intercept_sums_offset)
        cdef const double *values
        for partition in range(1, self.n_partitions if self.sums else 0):
            values = <double *>(self.get_scratch(partition) + self.intercept_sums_offset)
            for k in range(self.n_outputs):
                totals[k] += values[k]
        for k in range(self.n_outputs if self.sums else 0):
            total = totals[k]
            store_scalar(self.sums, intercept_start + k, self.itemsize, total)
            if self.squares:
                store_scalar(self.squares, intercept_start + k, self.itemsize, total)
        if self.reads_labels:
            return self.sum_partition_values(self.losses_offset), min_change
        return loss, min_change

    cdef cnp.ndarray sum_partition_values(self, Index offset):
        """Return the sums over the partitions of the `n_outputs` doubles at scratch `offset`."""
        totals = allocate_zero_vector(self.n_outputs, cnp.NPY_DOUBLE)
        cdef double *out = get_double_pointer(totals)
        cdef const double *values
        cdef Index k
        cdef int partition
        for partition in range(self.n_partitions):
            values = <double *>(self.get_scratch(partition) + offset)
            for k in range(self.n_outputs):
                out[k] += values[k]
        return totals

    cdef Index get_first_row(self, int partition) noexcept nogil:
        return min(
            self.n_rows,
            round_up(get_partition_start(self.n_rows, partition, self.n_partitions), self.lanes),
        )

    cdef void begin_partition(self, char *scratch) noexcept nogil:
        pass

    cdef void compute_logits(self, char *scratch, Index first_row, Index n_rows, char *z,
                             char *u) noexcept nogil:
        """Write z = (X W)' unless `is_W_zero`, and u = (X V)' if V is set, for a tile of rows.

        For leverages, u is computed from the elementwise square of X.
        """

    cdef void accumulate_sums(self, char *scratch, Index first_row, Index n_rows,
                              char *row_outputs) noexcept nogil:
        """Add X' R to the partition's sums, where `row_outputs` holds R' for a tile of rows."""

    cdef void *load_row_data(self, DenseView view, char *buffer, Index first_row,
                             Index n_rows) noexcept nogil:
        """Copy a tile of `view` to `buffer` by columns. Return `buffer`, or NULL for no view."""
        if view is None:
            return NULL
        self.simd.load(&view.view, Window(first_row, n_rows, 0, view.n_columns), Buffer(NULL, 0),
                       Buffer(buffer, self.stride), PrefetchRange(NULL, 0))
        return buffer

    cdef void apply_softmax(self, char *scratch, Tile *tile, Index first_row) noexcept nogil:
        cdef Index n_rows = tile.n_rows
        tile.offset = self.load_row_data(
            self.targets_view.offset, scratch + self.logit_shift_offset, first_row, n_rows
        )
        tile.weights = self.load_row_data(
            self.targets_view.weights, scratch + self.weights_offset, first_row, n_rows
        )
        if self.output_kind == primitives.RESIDUAL:
            tile.labels = self.load_row_data(
                self.targets_view.labels, scratch + self.labels_offset, first_row, n_rows
            )
            tile.targets = self.load_row_data(
                self.targets_view.targets, scratch + self.targets_offset, first_row, n_rows
            )
        self.simd.softmax(tile)

    cdef void run_partition(self, int partition) noexcept nogil:
        cdef char *scratch = self.get_scratch(partition)
        self.initialize_tile(scratch)
        self.begin_partition(scratch)
        self.process_rows(
            scratch, 0, self.get_first_row(partition), self.get_first_row(partition + 1)
        )

    cdef void initialize_tile(self, char *scratch) noexcept nogil:
        """Set the constant fields of a partition's tile, and zero the sums that it accumulates."""
        cdef Tile *tile = <Tile *>(scratch + self.tile_offset)
        memset(tile, 0, sizeof(Tile))
        memset(scratch + self.intercept_sums_offset, 0, self.n_outputs * 8)
        tile.output_kind = self.output_kind
        tile.stride = self.stride
        tile.smoothing = self.targets_view.smoothing
        tile.n_reference_classes = self.targets_view.n_classes - self.n_outputs
        tile.z = scratch + self.z_offset
        if self.V:
            tile.u = scratch + self.u_offset
            tile.u_bias = self.V + self.n_features * self.n_outputs * self.itemsize
        if self.reads_labels:
            memset(scratch + self.losses_offset, 0, self.n_outputs * 8)
            tile.label_cursors = <LabelCursor *>(scratch + self.cursors_offset)

    cdef void process_rows(self, char *scratch, Index first_output, Index first_row,
                           Index end_row) noexcept nogil:
        """Process rows [first_row, end_row), for `n_tile_outputs` outputs from `first_output`."""
        cdef char *z = scratch + self.z_offset
        cdef Tile *tile = <Tile *>(scratch + self.tile_offset)
        cdef Index class_bytes = self.stride * self.itemsize
        cdef Index n_classes = self.n_tile_outputs + tile.n_reference_classes
        cdef Index reference_bytes = tile.n_reference_classes * class_bytes
        cdef Index k

        tile.n_classes = n_classes
        tile.z_bias = self.W + (self.n_features * self.n_outputs + first_output) * self.itemsize
        if self.sums:
            tile.sums = <double *>(scratch + self.intercept_sums_offset) + first_output
        if self.reads_labels:
            tile.losses = <double *>(scratch + self.losses_offset) + first_output
            tile.first_row = (<LabelsView>self.targets_view).first_row + first_row
            for k in range(n_classes):
                tile.label_cursors[k] = (
                    (<LabelsView>self.targets_view).find_cursor(first_output + k, tile.first_row)
                )

        while first_row < end_row and not self.poll_cancellation():
            tile.n_rows = min(self.tile_rows, end_row - first_row)
            if self.is_W_zero:
                memset(z, 0, n_classes * class_bytes)
            self.compute_logits(
                scratch, first_row, tile.n_rows, z + reference_bytes,
                scratch + self.u_offset + reference_bytes,
            )
            self.apply_softmax(scratch, tile, first_row)
            if self.row_outputs:
                self.simd.store(
                    z + (n_classes - self.n_output_columns) * class_bytes, self.stride,
                    tile.n_rows, self.n_output_columns,
                    self.row_outputs + first_row * self.n_output_columns * self.itemsize,
                )
            if self.sums:
                self.accumulate_sums(scratch, first_row, tile.n_rows, z + reference_bytes)
            first_row += tile.n_rows
            tile.first_row += tile.n_rows
