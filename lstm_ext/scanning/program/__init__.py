"""The step program: what a cell computes for one batch row, in a form that any device can run."""
