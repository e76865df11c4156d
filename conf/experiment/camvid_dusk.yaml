# @package _global_
# domain_adaptation: CamVid from day to dusk, within 20 minutes on 2 cores.
defaults:
  - override /task: domain_adaptation
  - override /data: label_folders

task:
  warmup: {share: 16}
  # At the paper's weights the pseudo-labels outvote the source, and the small classes fade.
  stage1:
    share: 4
    temperature: 3.0
    threshold: 0.7
    reverse_ce_weight: 0.1
    regulariser_weight: 0.0
    consistency_weight: 1.0
  distil: {share: 1, lr_factor: 0.1, statistics: all, ce_weight: 0.1}

data:
  source: day
  target: dusk
  validation: dusk_val
  class_names: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  ignore_index: 11
  match_tones: 0.75

trainer:
  steps: 1100
  batch_size: 2
  checkpoint_every: 500
