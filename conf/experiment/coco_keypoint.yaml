# @package _global_
# keypoint_rcnn: the reference recipe for COCO 2017, which published box AP 0.546 and keypoint AP 0.650.
defaults:
  - common: resnet50_fpn
  - _self_
  - override /task: keypoint_rcnn
  - override /data: coco

task:
  model:
    head_widths: [512, 512, 512, 512, 512, 512, 512, 512]
  schedule:
    milestones: [0.7826, 0.9348]  # after 36 and 43 epochs

data:
  short_sides: [640, 672, 704, 736, 768, 800]
  skip_empty: true
  min_keypoints: 10

trainer:
  steps: 133400  # 46 epochs of about 46,400 images
  eval_every: 2900
