# @package _global_
# optic_flow: full-size PWC-lite on Sintel with UFlow's losses and schedule; for a GPU.
defaults:
  - override /task: optic_flow
  - override /data: sintel

task:
  model:
    name: pwc_lite
    pwc_lite:
      pyramid: [16, 32, 64, 96, 128, 192]
      decoder: [128, 128, 96, 64, 32]
      context: [128, 128, 128, 96, 64, 32]
      radius: 4
  loss:
    scales: [1.0]
    charbonnier: {weight: 0.0}
    ssim: {weight: 0.0}
    census: {weight: 1.0, radius: 3}
    smoothness:
      weight: 4.0
      scales: [0.0, 1.0]  # at 1/4 resolution
      order: 1
      edge_sharpness: 150.0
    occlusion: {method: range_map, start: 0.0}
  optimizer: {name: adam, lr: 1.0e-4}
  schedule: {name: constant, warmup_steps: 0}

data:
  crop: [384, 832]

trainer:
  steps: 1000000
  batch_size: 1
  clip_norm: null
  workers: null
  checkpoint_every: 2000
  eval_every: 20000
  log_every: 100
