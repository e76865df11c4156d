# @package _global_
# The keys that mask_rcnn and keypoint_rcnn share.
task:
  model:
    backbone: resnet18      # resnet18, resnet34, resnet50 or resnet101
    backbone_weights: auto  # ImageNet: auto, pretrained, random or a file
    backbone_tag: a1_in1k   # which of timm's; tv_in1k are torchvision's
    weights: random         # the whole model; pretrained is torchvision's on COCO, at its sizes
    trainable_stages: 3     # of a pretrained backbone, from the top; a random one trains whole
    fpn_channels: 64
    anchor_sizes: [24, 48, 96, 192, 384]  # one for each level of the pyramid
    anchor_ratios: [0.5, 1.0, 2.0]        # height over width
    train_proposals: {before_nms: 300, after_nms: 100}
    test_proposals: {before_nms: 300, after_nms: 100}
    regions_per_image: 48   # sampled to train the heads, a quarter of them objects
    box_width: 256
    head_widths: [64, 64, 64]  # the convolutions of the mask or keypoint head
    detections: 30          # the most in an image
    min_score: 0.05
  overlay_score: 0.5        # overlays show the detections above this

  optimizer: {name: adamw, lr: 7.0e-4, weight_decay: 0.01, momentum: 0.9}
  schedule: {name: cosine, warmup_steps: 30, decay_from: 0.0, final_factor: 0.01, milestones: []}

trainer:
  steps: 800
  batch_size: 2
  clip_norm: 10.0
  workers: null
  checkpoint_every: 400
  eval_every: 400
