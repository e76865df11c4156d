# @package _global_
# Self-supervised optic flow.
defaults:
  - override /data: samples

task:
  name: optic_flow
  _target_: amp_zoo.tasks.optic_flow.task.OpticFlow
  _schema_: amp_zoo.tasks.optic_flow.config.FlowConfig

  keep_fp32:
    # In half, pixel coordinates lose their fractions, Charbonnier's ε² is 0 (a NaN gradient
    # wherever the flow is flat), and SSIM's variances cancel.
    - loss

  model:
    name: pwc_lite  # pwc_lite, motionnet or raft_small; only its section below applies
    pwc_lite:
      pyramid: [16, 32, 32, 48]  # channels at 1/2, 1/4, ...
      decoder: [48, 32, 32]
      context: [32, 32]          # [] for no context network
      radius: 2                  # of the cost volume
      keep_fp32:
        - model.warp  # its sampling grid needs fractions of a pixel
    motionnet:
      frames: 11
      width: 64
      keep_fp32: []
    raft_small:
      iterations: 12
      weights: random  # the published ones were trained on true flow; or pretrained, auto, a file
      keep_fp32:
        - model.raft.corr_block  # sums 128 products before it scales them down

  loss:
    scales: null  # weights of the next three terms at each output, finest first; null suits the model
    charbonnier: {weight: 1.0, epsilon: 1.0e-3, alpha: 0.5}
    ssim: {weight: 0.5, radius: 1, sigma: null}  # a flat window, or Gaussian with a sigma
    census: {weight: 0.3, radius: 1}             # radius 3 is a 7×7 window
    smoothness:
      weight: 0.4
      scales: null           # likewise, for this term
      order: 1               # 1 favours constant flow, 2 affine flow
      edge_sharpness: 10.0   # how fast the penalty fades at an image edge; 0 ignores edges
      epsilon: 1.0e-3
      alpha: 0.5
    occlusion:
      method: range_map  # none, forward_backward or range_map
      start: 0.3         # the fraction of training after which occluded pixels are left out

  optimizer: {name: adam, lr: 3.0e-3, weight_decay: 0.0, momentum: 0.9}
  schedule: {name: cosine, warmup_steps: 30, decay_from: 0.0, final_factor: 0.01, milestones: []}

trainer:
  steps: 1400
  batch_size: 4
  clip_norm: 5.0
  workers: null
  checkpoint_every: 175
  eval_every: 350
