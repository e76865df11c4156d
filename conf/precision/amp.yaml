# fp16 autocast with loss scaling and the task's fp32 set.
name: amp
