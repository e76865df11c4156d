# fp32 with TF32 convolutions and products; needs an Ampere or later GPU.
name: tf32
