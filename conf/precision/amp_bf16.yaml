# bf16 autocast with the task's fp32 set.
name: amp_bf16
