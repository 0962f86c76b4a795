# cython: language_level=3, boundscheck=False, wraparound=False
"""Reads the header of a GGUF file.

A vocabulary is some hundred thousand strings, each found only by reading the one before it.
That takes seconds in Python and milliseconds here.
"""

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t

import numpy as np

from refengine.errors import ModelError

cdef enum:
    STRING = 8
    ARRAY = 9

# Far above any real file, and low enough that a damaged count is refused at once.
cdef enum:
    MAX_KEYS = 65536
    MAX_TENSORS = 65536
    MAX_STRINGS = 4194304
    MAX_AXES = 4

NUMBERS = {
    0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4",
    6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8",
}


cdef class Cursor:
    cdef object source
    cdef const unsigned char[::1] data
    cdef uint64_t at

    def __init__(self, source, uint64_t at):
        self.source, self.data, self.at = source, source, at

    cdef uint64_t take(self, uint64_t count, uint64_t size=1) except? 0:
        """Pass over `count` items and return where they start. Every read goes through here."""
        cdef uint64_t start = self.at
        if count > (<uint64_t>self.data.shape[0] - start) // size:
            raise ModelError(f"truncated or damaged: the header runs past the end at byte {start}")
        self.at += count * size
        return start

    cdef uint64_t integer(self, int size) except? 0:
        cdef uint64_t start = self.take(size), value = 0
        cdef int i
        for i in range(size):
            value |= <uint64_t>self.data[start + i] << (8 * i)
        return value

    cdef uint64_t count(self, int size, uint64_t limit, str what) except? 0:
        cdef uint64_t n = self.integer(size)
        if n > limit:
            raise ModelError(f"damaged: it claims {n} {what}, and the limit is {limit}")
        return n

    cdef str string(self):
        cdef uint64_t length = self.integer(8)
        cdef uint64_t start = self.take(length)
        return PyUnicode_DecodeUTF8(<const char *>&self.data[0] + start, length, "replace")

    cdef object numbers(self, uint64_t kind, uint64_t count):
        if kind not in NUMBERS:
            raise ModelError(f"damaged: a value before byte {self.at} has the unknown type {kind}")
        dtype = np.dtype(NUMBERS[kind])
        return np.frombuffer(self.source, dtype, count, self.take(count, dtype.itemsize))

    cdef object value(self):
        cdef uint64_t kind = self.integer(4)
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.numbers(kind, 1).item()
        kind = self.integer(4)
        if kind == STRING:
            return [self.string() for _ in range(self.count(8, MAX_STRINGS, "strings"))]
        return self.numbers(kind, self.integer(8))


def scan(source):
    """Return (metadata, tensors, the header's size). The caller has checked the first 8 bytes.

    `tensors` maps each name to (ggml's sizes, type number, offset in the data section).
    """
    cdef Cursor cursor = Cursor(source, 0)
    cursor.take(8)
    n_tensors = cursor.count(8, MAX_TENSORS, "tensors")
    n_keys = cursor.count(8, MAX_KEYS, "metadata keys")

    metadata, tensors = {}, {}
    for _ in range(n_keys):
        key = cursor.string()
        if key in metadata:
            raise ModelError(f"damaged: the key {key!r} appears twice")
        metadata[key] = cursor.value()
    for _ in range(n_tensors):
        name = cursor.string()
        if name in tensors:
            raise ModelError(f"damaged: the tensor {name!r} appears twice")
        sizes = [cursor.integer(8) for _ in range(cursor.count(4, MAX_AXES, "axes in a tensor"))]
        kind = cursor.integer(4)
        tensors[name] = (tuple(sizes), kind, cursor.integer(8))
    return metadata, tensors, cursor.at
