# @package _global_
# The keys that mask_rcnn and keypoint_rcnn share.
task:
  model:
    backbone: resnet18      # torchvision's resnet18, 34, 50 or 101; or any of timm's, like convnext_tiny
    backbone_weights: pretrained  # ImageNet: pretrained, random or a file
    backbone_tag: a1_in1k   # which weights those four get; tv_in1k are torchvision's. For others: NAME.TAG
    weights: random         # the whole model; pretrained is torchvision's on COCO, at its sizes
    coco_classes: false     # take COCO's classes, and not the data's, as mode=predict does with no checkpoint
    trainable_stages: 3     # of a pretrained backbone, from the top; a random one trains whole
    fpn_channels: 64
    anchor_sizes: null      # five, one for each level of the pyramid; null fits them to the labels
    anchor_ratios: [0.5, 1.0, 2.0]  # height over width
    train_proposals: {before_nms: 300, after_nms: 100}
    test_proposals: {before_nms: null, after_nms: null}  # null is 300 and 100, or more for many detections
    regions_per_image: 48   # sampled to train the heads, a quarter of them objects
    box_width: 256
    head_widths: [64, 64, 64]  # the convolutions of the mask or keypoint head
    detections: null        # the most in an image; null is 30, or more if the labels need it
    min_score: 0.05         # detections below this are dropped
  overlay_score: 0.5        # overlays show the detections above this, and in a video they start a track
  max_tracks: null          # how many objects a video has; 0 is any number; null too, but data=deeplabcut guesses it
  mask_pasting: null        # null is exact; torchvision rounds boxes to whole pixels, as published APs do

  # Your own parts, each built by Hydra's instantiate; see docs/own_parts.md.
  network: null       # a backbone: +task.network._target_=mine.build
  extra_losses: null  # +task.extra_losses.edges._target_=mine.Edges +task.extra_losses.edges.loss_weight=0.1
  augment: null       # +task.augment._target_=torchvision.transforms.v2.RandomPhotometricDistort

  optimizer: {name: adamw, lr: 7.0e-4, weight_decay: 0.01, momentum: 0.9}
  schedule: {name: cosine, warmup_steps: 30, decay_from: 0.0, final_factor: 0.01, milestones: []}

trainer:
  steps: 800
  batch_size: 2
  clip_norm: 10.0
  workers: null
  checkpoint_every: 400
  eval_every: null
