"""vitforge's own fused kernels."""
