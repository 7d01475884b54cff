"""The fused backend on the CPU: Numba kernels, and the plan that runs a program through them."""
