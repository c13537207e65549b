"""`scan`: a recurrent cell written in PyTorch, run by native kernels. See docs/design/scan.md."""
