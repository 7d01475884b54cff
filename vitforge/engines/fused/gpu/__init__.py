"""The fused kernels for NVIDIA GPUs, written in the Triton language."""
