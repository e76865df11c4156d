# @package _global_
task:
  name: spirals
  _target_: spirals.Spirals
  width: 64
  lr: 0.01
  keep_fp32: [head]
trainer:
  steps: 150
  batch_size: 32
