# Allocation of C-contiguous arrays through NumPy's C API, which has less overhead than np.empty.
cimport numpy as cnp

from softlogit.kernels.runtime.primitives cimport Index


cdef inline cnp.ndarray allocate_like(cnp.ndarray array):
    """Return an uninitialized array with the shape and dtype of `array`, aligned if it is large."""
    if cnp.PyArray_NBYTES(array) < 2**16:
        return cnp.PyArray_EMPTY(array.ndim, array.shape, cnp.PyArray_TYPE(array), False)
    return allocate_aligned(array.ndim, array.shape, array.descr)


cdef inline cnp.ndarray allocate_aligned(int ndim, cnp.npy_intp *shape, cnp.dtype dtype):
    """Return an uninitialized array that is 64-byte aligned and followed by 64 bytes of padding.

    NumPy aligns to 16 bytes only.
    """
    cdef Index n_bytes = cnp.PyArray_MultiplyList(shape, ndim) * dtype.itemsize
    memory = allocate_vector(n_bytes + 128, cnp.NPY_UINT8)
    cdef size_t start = (<size_t>cnp.PyArray_DATA(memory) + 63) // 64 * 64
    array = cnp.PyArray_SimpleNewFromData(ndim, shape, dtype.type_num, <void *>start)
    cnp.set_array_base(array, memory)
    return array


cdef inline cnp.ndarray allocate_vector(Index size, int dtype):
    cdef cnp.npy_intp shape = size
    return cnp.PyArray_EMPTY(1, &shape, dtype, False)


cdef inline cnp.ndarray allocate_matrix(Index n_rows, Index n_columns, int dtype):
    cdef cnp.npy_intp[2] shape = [n_rows, n_columns]
    return cnp.PyArray_EMPTY(2, shape, dtype, False)


cdef inline cnp.ndarray allocate_zero_vector(Index size, int dtype):
    cdef cnp.npy_intp shape = size
    return cnp.PyArray_ZEROS(1, &shape, dtype, False)


cdef inline cnp.ndarray allocate_zero_matrix(Index n_rows, Index n_columns):
    cdef cnp.npy_intp[2] shape = [n_rows, n_columns]
    return cnp.PyArray_ZEROS(2, shape, cnp.NPY_DOUBLE, False)


cdef inline void *allocate_owned_zeros(list owner, Index count, Index itemsize) except NULL:
    """Return 64-byte aligned memory for `count` zeros, which the list `owner` keeps alive."""
    cdef cnp.npy_intp n_bytes = count * itemsize + 128
    array = cnp.PyArray_ZEROS(1, &n_bytes, cnp.NPY_UINT8, 0)
    owner.append(array)
    return <void *>((<size_t>cnp.PyArray_DATA(array) + 63) // 64 * 64)


cdef inline double *allocate_owned_doubles(list owner, Index count) except NULL:
    return <double *>allocate_owned_zeros(owner, count, sizeof(double))


cdef inline void *get_typed_pointer(array, int dtype) except NULL:
    """Return the data pointer of `array`, whose NumPy type number must be `dtype`."""
    if not (cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray?>array) and cnp.PyArray_ISNOTSWAPPED(array)
            and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), dtype)):
        raise TypeError(
            f"array must be C-contiguous with dtype {cnp.PyArray_DescrFromType(dtype)}; "
            f"got dtype {array.dtype}, shape {array.shape} and strides {array.strides}."
        )
    return cnp.PyArray_DATA(array)


cdef inline double *get_double_pointer(array) except NULL:
    return <double *>get_typed_pointer(array, cnp.NPY_DOUBLE)


cdef inline Index *get_index_pointer(array) except NULL:
    return <Index *>get_typed_pointer(array, cnp.NPY_INTP)
