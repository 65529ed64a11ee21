"""The CPU kernels' source, for Numba. It is imported only to compile a kernel that is not cached yet."""
