"""SIMD twins of the hot kernels, on threads. Each gives the same bits as its definition."""
