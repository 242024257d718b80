"""A NumPy memory handler that counts the bytes of one call's live arrays, and enforces a limit.

The kernels allocate only through NumPy, so the count covers them too. NumPy keeps the current
handler in a context variable, so each thread has its own. An array is freed by the handler that
allocated it, even after the call has returned.
"""
cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport (
    PyCapsule_GetContext,
    PyCapsule_GetPointer,
    PyCapsule_New,
    PyCapsule_SetContext,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int64_t
from libc.string cimport strcpy

cdef extern from * nogil:
    int64_t add_atomically "__sync_add_and_fetch"(int64_t *total, int64_t increment)

cnp.import_array()

cdef enum:
    # The header stores the block's size, which NumPy does not pass to realloc. 16 bytes preserve
    # the alignment of the data.
    HEADER_BYTES = 16
    # The minimum size of a block that can be rejected. Smaller blocks are only counted, so that an
    # error can still be reported.
    MIN_REJECTED_BYTES = 65536

cdef const char *CAPSULE_NAME = "mem_handler"

cdef struct AllocatorState:
    cnp.PyDataMemAllocator *allocator
    double max_bytes
    int64_t live_bytes, rejected_total_bytes


@cython.final
@cython.no_gc
cdef class MemoryBudget:
    """A limit of `max_bytes` on the total size of the live arrays allocated during `run`."""

    cdef AllocatorState state
    cdef cnp.PyDataMem_Handler handler
    cdef object previous_capsule
    cdef bint is_active

    def __init__(self, double max_bytes):
        self.state.max_bytes = max_bytes

    @property
    def max_bytes(self):
        return self.state.max_bytes

    @property
    def live_bytes(self):
        return self.state.live_bytes

    @property
    def rejected_total_bytes(self):
        """The total bytes that the last rejected allocation needed, or 0 if none was rejected.

        The total is `live_bytes` at that time plus the requested bytes.
        """
        return self.state.rejected_total_bytes

    def run(self, function, tuple args, dict kwargs):
        """Return `function(*args, **kwargs)`, raising MemoryError if it exceeds `max_bytes`.

        Call `run` only once per budget. No bytecode runs between the call and the restoration of
        the previous handler, so KeyboardInterrupt cannot prevent it.
        """
        self.previous_capsule = cnp.PyDataMem_GetHandler()
        self.state.allocator = get_allocator(self.previous_capsule)
        cnp.PyDataMem_SetHandler(self.create_capsule())
        self.is_active = True
        try:
            return function(*args, **kwargs)
        finally:
            # A copy of the context, such as an asyncio task's, can outlive the call.
            self.is_active = False
            self.state.max_bytes = INFINITY
            cnp.PyDataMem_SetHandler(self.previous_capsule)

    cdef object create_capsule(self):
        """Return a PyCapsule of `handler` for NumPy. It owns a reference to this budget."""
        strcpy(self.handler.name, "softlogit")
        self.handler.version = 1
        self.handler.allocator.ctx = &self.state
        self.handler.allocator.malloc = allocate_block
        self.handler.allocator.calloc = allocate_zeroed_block
        self.handler.allocator.realloc = reallocate_block
        self.handler.allocator.free = free_block
        capsule = PyCapsule_New(&self.handler, CAPSULE_NAME, release_budget)
        PyCapsule_SetContext(capsule, <void *>self)
        Py_INCREF(self)
        return capsule


def get_active_budget():
    """Return the budget that is running in this context, or None."""
    capsule = cnp.PyDataMem_GetHandler()
    if get_allocator(capsule).free != free_block:
        return None
    cdef MemoryBudget budget = <MemoryBudget>PyCapsule_GetContext(capsule)
    return budget if budget.is_active else None


cdef cnp.PyDataMemAllocator *get_allocator(capsule) except NULL:
    return &(<cnp.PyDataMem_Handler *>PyCapsule_GetPointer(capsule, CAPSULE_NAME)).allocator


cdef void release_budget(capsule) noexcept:
    Py_XDECREF(<PyObject *>PyCapsule_GetContext(capsule))


cdef bint check_allocation(AllocatorState *state, int64_t n_bytes) noexcept:
    """Return whether `n_bytes` may be allocated. If not, set `state.rejected_total_bytes`."""
    if n_bytes < MIN_REJECTED_BYTES or <double>state.live_bytes + n_bytes <= state.max_bytes:
        return True
    state.rejected_total_bytes = state.live_bytes + n_bytes
    return False


cdef void *register_block(AllocatorState *state, void *block, size_t n_bytes,
                          size_t previous_bytes) noexcept:
    """Add `n_bytes - previous_bytes` to `state.live_bytes`, and return the data of `block`.

    Return NULL if `block` is NULL.
    """
    if block == NULL:
        return NULL
    (<size_t *>block)[0] = n_bytes
    add_atomically(&state.live_bytes, <int64_t>n_bytes - <int64_t>previous_bytes)
    return <char *>block + HEADER_BYTES


cdef void *allocate_block(void *context, size_t n_bytes) noexcept:
    cdef AllocatorState *state = <AllocatorState *>context
    if not check_allocation(state, n_bytes):
        return NULL
    cdef void *block = state.allocator.malloc(state.allocator.ctx, n_bytes + HEADER_BYTES)
    return register_block(state, block, n_bytes, 0)


cdef void *allocate_zeroed_block(void *context, size_t count, size_t itemsize) noexcept:
    cdef AllocatorState *state = <AllocatorState *>context
    cdef size_t n_bytes = count * itemsize
    if not check_allocation(state, n_bytes):
        return NULL
    cdef void *block = state.allocator.calloc(state.allocator.ctx, n_bytes + HEADER_BYTES, 1)
    return register_block(state, block, n_bytes, 0)


cdef void *reallocate_block(void *context, void *data, size_t n_bytes) noexcept:
    if data == NULL:
        return allocate_block(context, n_bytes)
    cdef AllocatorState *state = <AllocatorState *>context
    cdef void *block = <char *>data - HEADER_BYTES
    cdef size_t previous_bytes = (<size_t *>block)[0]
    if not check_allocation(state, <int64_t>n_bytes - <int64_t>previous_bytes):
        return NULL
    block = state.allocator.realloc(state.allocator.ctx, block, n_bytes + HEADER_BYTES)
    return register_block(state, block, n_bytes, previous_bytes)


cdef void free_block(void *context, void *data, size_t _size_hint) noexcept:
    if data == NULL:
        return
    cdef AllocatorState *state = <AllocatorState *>context
    cdef void *block = <char *>data - HEADER_BYTES
    cdef size_t n_bytes = (<size_t *>block)[0]
    add_atomically(&state.live_bytes, -<int64_t>n_bytes)
    state.allocator.free(state.allocator.ctx, block, n_bytes + HEADER_BYTES)
