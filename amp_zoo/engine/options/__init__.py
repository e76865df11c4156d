"""What a `trainer.` key turns on: EMA, freezing, activation checkpointing, compiling, patience."""
