"""The host's cost on CUDA, measured with a driver and a cuBLAS that do nothing."""
