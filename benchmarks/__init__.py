"""Measurements, each against an alternative in the same run. `python -m benchmarks` runs them all."""
