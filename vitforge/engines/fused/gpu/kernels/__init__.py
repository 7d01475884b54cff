"""The GPU kernels, in the Triton language."""
