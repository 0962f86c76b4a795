"""SIMD kernels, run on threads. Each gives the same bits as its definition in `spec/`."""
