"""The ONNX Runtime backend, on the CPU and on CUDA."""
