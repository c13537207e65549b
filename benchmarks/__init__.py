"""Timings beside torch's layers. `pytest benchmarks` runs them."""
