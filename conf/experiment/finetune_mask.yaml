# @package _global_
# mask_rcnn: torchvision's COCO model, with new heads for your classes.
defaults:
  - coco_mask
  - _self_

task:
  mask_pasting: null
  model:
    weights: pretrained
  optimizer: {lr: 0.0025}  # for 2 images a step
  schedule: {name: cosine, warmup_steps: 100, final_factor: 0.01}

data:
  skip_empty: false
  min_keypoints: 0

trainer:
  steps: 3000
  accumulate: 1
  checkpoint_every: 500
  eval_every: 500
