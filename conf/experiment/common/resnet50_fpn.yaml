# @package _global_
# The sizes and optimiser of torchvision's reference ResNet-50 FPN models.
task:
  model:
    backbone: resnet50
    backbone_weights: pretrained
    backbone_tag: tv_in1k
    trainable_stages: 3
    fpn_channels: 256
    anchor_sizes: [32, 64, 128, 256, 512]
    train_proposals: {before_nms: 2000, after_nms: 2000}
    test_proposals: {before_nms: 1000, after_nms: 1000}
    regions_per_image: 512
    box_width: 1024
    detections: 100
  optimizer: {name: sgd, lr: 0.02, weight_decay: 1.0e-4, momentum: 0.9}  # for 16 images a step
  schedule: {name: steps, warmup_steps: 1000}

data:
  short_sides: [800]
  test_short_side: 800
  max_side: 1333
  group_by_aspect: true

trainer:
  batch_size: 2
  accumulate: 8
  clip_norm: null
  workers: null
  checkpoint_every: 1000
  log_every: 20
