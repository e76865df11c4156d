"""What stands in for a GPU on a CPU: CUDA's autocast rules, emulated, and two faster kernels."""
