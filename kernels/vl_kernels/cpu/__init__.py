"""CPU kernels for float32 and bfloat16, in Numba. This folder launches them on tensors, and jit/ has their source."""
