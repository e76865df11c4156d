# A control: fp32, from weights that are moved by one fp16 rounding error.
name: fp32_nudged
