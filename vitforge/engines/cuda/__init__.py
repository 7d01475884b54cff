"""What the GPU backends share: the CUDA driver, streams, device arrays and nvJPEG."""
