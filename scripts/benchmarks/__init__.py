"""What `scripts/benchmark.py` and `scripts/gpu_check` measure."""
