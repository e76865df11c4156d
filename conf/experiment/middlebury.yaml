# @package _global_
# optic_flow: some minutes on 2 cores; trains on Middlebury without labels, and scores on the same.
defaults:
  - override /task: optic_flow
  - override /data: middlebury

task:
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
  steps: 3000
  batch_size: 1
  clip_norm: 20.0
  checkpoint_every: 500
  eval_every: 1000
