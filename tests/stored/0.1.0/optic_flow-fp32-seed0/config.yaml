format: 1
mode: train
experiment: null
seed: 0
device: cpu
checkpoint: null
input: null
precision:
  name: fp32
  backend: auto
  keep_fp32: []
  repair: false
  initial_scale: 256.0
  growth_interval: 2000
trainer:
  steps: 4
  batch_size: 1
  accumulate: 1
  clip_norm: 5.0
  workers: 0
  checkpoint_every: 175
  eval_every: 350
  log_every: 10
  shadow_every: 0
  deterministic: false
  compile: false
  skip_broken_files: false
task:
  name: optic_flow
  model:
    name: pwc_lite
    pwc_lite:
      pyramid:
      - 4
      - 4
      decoder:
      - 4
      - 4
      context: []
      radius: 1
      keep_fp32:
      - model.warp
    motionnet:
      frames: 11
      width: 64
      keep_fp32: []
    raft_small:
      iterations: 12
      weights: random
      keep_fp32:
      - model.raft.corr_block
  loss:
    scales: null
    charbonnier:
      weight: 1.0
      epsilon: 0.001
      alpha: 0.5
    ssim:
      weight: 0.5
      radius: 1
      sigma: null
    census:
      weight: 0.3
      radius: 1
    smoothness:
      weight: 0.4
      epsilon: 0.001
      alpha: 0.5
      scales: null
      order: 1
      edge_sharpness: 10.0
    occlusion:
      method: range_map
      start: 0.3
  optimizer:
    name: adam
    lr: 0.003
    weight_decay: 0.0
    momentum: 0.9
  schedule:
    name: cosine
    warmup_steps: 30
    decay_from: 0.0
    final_factor: 0.01
    milestones: []
  keep_fp32:
  - loss
data:
  name: samples
  root: null
  val_root: null
  val_share: 0.1
  val_samples: 1
  max_side: 640
  crop:
  - 32
  - 32
  zoom:
  - 1.0
  - 1.0
  colour_jitter: 0.2
  cache_megabytes: 512
  moving_crops: 0.0
  max_motion: 6.0
