"""Fidelity against the 16-bit cache, and the benchmark tasks."""
