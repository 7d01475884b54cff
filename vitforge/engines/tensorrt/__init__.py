"""The TensorRT and TensorRT for RTX backends."""
