"""Planning, compiling and launching the CUDA kernels."""
