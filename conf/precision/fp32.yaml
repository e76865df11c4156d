# Strict fp32, with TF32 off.
name: fp32
