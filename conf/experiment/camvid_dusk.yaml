# @package _global_
# domain_adaptation: CamVid from day to dusk, within 20 minutes on 2 cores.
defaults:
  - override /task: domain_adaptation
  - override /data: label_folders

task:
  warmup: {share: 0.7}
  stage1: {share: 0.2}
  distil: {share: 0.05}

data:
  source: day
  target: dusk
  validation: dusk_val
  class_names: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
  ignore_index: 11
  match_tones: 0.75

trainer:
  steps: 1200
  batch_size: 2
  checkpoint_every: 500
