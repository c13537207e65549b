"""Timings beside torch's layers. `python -m benchmarks` runs them and writes the report."""
