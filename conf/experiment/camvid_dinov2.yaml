# @package _global_
# domain_adaptation: CamVid from day to dusk, with a light head on a frozen DINOv2.
defaults:
  - override /task: domain_adaptation
  - override /data: label_folders

task:
  model: {name: dinov2_small, weights: pretrained}
  balance_pseudo_labels: false
  optimizer: {lr: 1.0e-5}  # the backbone's, if it is tuned
  warmup: {share: 3, head_lr_factor: 100.0, adversarial_weight: 0.0}
  stage1:
    share: 0.5
    lr_factor: 0.5
    head_lr_factor: 100.0
    temperature: 3.0
    threshold: 0.9
    ce_weight: 1.0
    reverse_ce_weight: 0.1
    regulariser_weight: 0.0
    consistency_weight: 0.0
  distil: {share: 0.25, lr_factor: 0.5, head_lr_factor: 100.0, statistics: frozen}

data:
  source: day
  target: dusk
  validation: dusk_val
  class_names: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  ignore_index: 11
  size: [364, 476]  # CamVid's own, in patches of 14 px; smaller images lose the thin classes
  crop: [364, 476]
  zoom: [1.0, 1.15]
  match_tones: 0.5

trainer:
  steps: 480
  batch_size: 2
  eval_every: 0  # a score costs as much as 30 steps, and each stage ends with one
  freeze: [model.encoder]  # [] tunes it
