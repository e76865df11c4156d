# @package _global_
# optic_flow: ten minutes on 2 cores; trains on Middlebury without labels, and scores on the same.
defaults:
  - override /task: optic_flow
  - override /data: middlebury

task:
  model:
    name: pwc_lite
    pwc_lite: {pyramid: [16, 32, 32, 48], decoder: [48, 32, 32], context: [32, 32, 32], radius: 2}
  loss:
    scales: [1.0, 0.1, 0.1]
    charbonnier: {weight: 0.0}
    ssim: {weight: 0.0}
    census: {weight: 1.0, radius: 3}
    smoothness: {weight: 4.0, order: 1, edge_sharpness: 30.0}
    occlusion: {method: range_map, start: 0.2}
  optimizer: {lr: 3.0e-3}

data:
  crop: [96, 96]
  colour_jitter: 0.0

trainer:
  steps: 6000
  batch_size: 2
  clip_norm: 20.0
  checkpoint_every: 500
  eval_every: 1000
