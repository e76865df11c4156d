# @package _global_
# optic_flow: about ten minutes on a CPU; trains on Middlebury without labels, and scores on the same.
defaults:
  - override /task: optic_flow
  - override /data: middlebury

task:
  model:
    shared_pyramid: {iterations: 3}
  loss:
    charbonnier: {weight: 0.0}
    ssim: {weight: 0.0}
    census: {weight: 1.0, radius: 3}
    smoothness: {weight: 4.0, order: 1, edge_sharpness: 30.0}
    occlusion: {method: range_map, start: 0.0}
  optimizer: {lr: 1.5e-3}

data:
  zoom: [0.6, 1.0]
  colour_jitter: 0.0

trainer:
  steps: 5000
  batch_size: 1
  clip_norm: 20.0
  checkpoint_every: 500
