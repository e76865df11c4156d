# amp without the task's fp32 set, as a first port would be.
name: amp_naive
