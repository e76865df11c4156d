# @package _global_
# mask_rcnn: pedestrians, in under 15 minutes on a CPU.
defaults:
  - override /task: mask_rcnn
  - override /data: penn_fudan

task:
  model:
    anchor_sizes: [24, 48, 96, 192, 384]
    anchor_ratios: [1.0, 2.0, 3.0]
  optimizer: {lr: 5.0e-4}

data:
  short_sides: [160, 176, 192, 208, 224]
  test_short_side: 192
  max_side: 352

trainer:
  steps: 1500
  checkpoint_every: 500
