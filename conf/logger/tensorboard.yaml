# TensorBoard and metrics.jsonl alone. Every run writes these.
name: tensorboard
