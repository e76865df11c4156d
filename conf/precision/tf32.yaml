# fp32 with TF32 convolutions and matmuls; needs an Ampere or later GPU.
name: tf32
