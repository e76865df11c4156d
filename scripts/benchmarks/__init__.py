"""What `scripts/benchmark.py` and `scripts/gpu_check` measure."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # of the checkout
