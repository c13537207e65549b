"""The native kernels of each device."""
