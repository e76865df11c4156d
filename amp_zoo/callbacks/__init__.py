"""The built-in callbacks: all that watches a run. The loop imports none of them."""
