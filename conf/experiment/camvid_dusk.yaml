# @package _global_
# domain_adaptation: CamVid from day to dusk, with ResNet-18 and matched tones.
defaults:
  - override /task: domain_adaptation
  - override /data: label_folders

task:
  stages: warmup  # the later ones lower this network's score; their keys apply if they are added
  balance_pseudo_labels: false
  warmup: {share: 16}
  stage1:
    share: 3
    statistics: frozen
    temperature: 3.0
    threshold: 0.7
    ce_weight: 0.3
    reverse_ce_weight: 0.1
    regulariser_weight: 0.0
    consistency_weight: 1.0
    strong_label_weight: 0.3
  distil: {share: 1, lr_factor: 0.1, statistics: frozen, ce_weight: 0.1}

data:
  source: day
  target: dusk
  validation: dusk_val
  class_names: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  ignore_index: 11
  match_tones: 0.75

trainer:
  steps: 800
  batch_size: 2
  checkpoint_every: 500
