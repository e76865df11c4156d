"""Export a task's prediction as one graph, for ONNX Runtime or torch, and check it."""
