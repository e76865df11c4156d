# @package _global_
# optic_flow: a narrow MotionNet with its published loss; needs no files.
defaults:
  - override /task: optic_flow
  - override /data: samples

task:
  model:
    name: motionnet
    motionnet: {frames: 11, width: 16}
  loss:
    scales: [1.0, 1.0, 1.0]
    charbonnier: {weight: 1.0, epsilon: 1.0e-4, alpha: 0.4}
    ssim: {weight: 1.0, radius: 5, sigma: 1.5}
    census: {weight: 0.0}
    smoothness:
      weight: 2.0  # the published term sums the two directions, and ours averages them
      scales: [0.01, 0.02, 0.04]
      order: 1
      edge_sharpness: 0.0
      epsilon: 1.0e-7  # its square is 0 in fp16: try precision=amp_naive
      alpha: 0.3
    occlusion: {method: none}
  optimizer: {lr: 5.0e-3}

data:
  crop: [32, 32]
  max_motion: 2.0
  colour_jitter: 0.0

trainer:
  steps: 2000
  batch_size: 4
  clip_norm: null
