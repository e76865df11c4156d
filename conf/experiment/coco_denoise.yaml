# @package _global_
# perceptual: denoise a folder of photos, such as COCO's, with a pretrained ResNet-18's features.
defaults:
  - override /task: perceptual
  - override /data: images

task:
  model:
    weights: pretrained
  loss:
    network: resnet18
    feature_weight: 1.0

data:
  noise: 0.1  # about 25 of 255

trainer:
  steps: 800
  eval_every: 0  # scoring whole photos would take much of the run's time
