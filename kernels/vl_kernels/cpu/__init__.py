"""Kernels for float32 on a CPU, written for Numba. This folder launches them on tensors, and jit/ has their source."""
