"""The ways onto the kernels for a model that was written for torch's layers."""
