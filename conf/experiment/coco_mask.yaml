# @package _global_
# mask_rcnn: the reference recipe for COCO 2017, which published box AP 0.379 and mask AP 0.346.
defaults:
  - common: resnet50_fpn
  - _self_
  - override /task: mask_rcnn
  - override /data: coco

task:
  mask_pasting: torchvision  # as for the published AP
  model:
    head_widths: [256, 256, 256, 256]
  schedule:
    milestones: [0.6154, 0.8462]  # after 16 and 22 epochs

data:
  skip_empty: true

trainer:
  steps: 190554  # 26 epochs of about 117,000 images
  eval_every: 7329
