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
    # shared_pyramid, pwc_lite, arflow, motionnet or raft_small; only its section below applies.
    # auto is shared_pyramid for files, and pwc_lite to train on data=samples. Typing a key of either chooses it.
    name: auto
    shared_pyramid:
      levels: null       # of the image pyramid; null is enough for the motion in the training frames
      solver: global     # global keeps the flow smooth on plain and repeating surfaces; local is Lucas-Kanade
      iterations: 2      # at each level, to predict; training takes one
      pyramid: [16, 32]  # channels at 1/2 and 1/4 of each level
      decoder: [48, 32, 32]
      context: [32, 32, 32]  # [] for no context network
      radius: 2              # of the cost volume
      upsampling: learned    # or bilinear
      level_dropout: 0.0     # the probability that a level leaves a training pair's flow as it is
      keep_fp32:
        - model.propagation   # these two sample at fractions of a pixel
        - model.warp
        - model.lucas_kanade  # its determinants are 0 in fp16
    pwc_lite:  # also for arflow, which has the published layers; experiment=sintel has their sizes
      pyramid: [16, 32, 32, 48]  # channels at 1/2, 1/4, ...
      decoder: [48, 32, 32]
      context: [32, 32]
      radius: 2
      upsampling: bilinear
      level_dropout: 0.0
      weights: null  # a file to start from: an export of ours, or for arflow a published checkpoint
      keep_fp32:
        - model.warp  # its sampling grid needs fractions of a pixel
    motionnet:
      frames: 11
      width: 64
      keep_fp32: []
    raft_small:
      iterations: 12
      weights: random  # the published ones were trained on true flow; or pretrained, or a file
      keep_fp32:
        - model.raft.corr_block  # sums 128 products before it scales them down

  # Parts of your own; see docs/own_parts.md. A network replaces all of `model`.
  network: null       # +task.network._target_=mine.build +task.network.width=8
  extra_losses: null  # +task.extra_losses.slow._target_=mine.slow +task.extra_losses.slow.loss_weight=0.1
  augment: null       # +task.augment._target_=torchvision.transforms.v2.RandomVerticalFlip

  loss:
    scales: null  # weights of the next three terms at each output, finest first; null suits the model
    charbonnier: {weight: 1.0, epsilon: 1.0e-3, alpha: 0.5}
    ssim: {weight: 0.5, radius: 1, sigma: null}  # a flat window, or Gaussian with a sigma
    census: {weight: 0.3, radius: 1, robust: true}  # radius 3 is 7×7; robust is UFlow's penalty, else ARFlow's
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
      threshold: null    # range_map: a pixel under this is occluded; null weights each by its value
    census_from: null    # from this fraction on, census replaces the first two terms, and forward_backward the method

  second_pass:     # the first pass's flow teaches a second, on a harder view of the frames
    method: none   # none, transform (ARFlow's) or crop (UFlow's)
    weight: 0.3
    start: 0.5     # the fraction of training at which it begins
    ramp: 0.1      # the fraction over which its weight then rises from 0
    margin: 16     # crop: the pixels cut off at each side
    zoom: 1.5      # transform: the largest zoom,
    rotation: 0.2  # rotation in radians,
    between_frames: 0.015  # difference of the two frames' zoom, rotation and shift,
    colour_jitter: 0.5     # and change of brightness, contrast and saturation
    keep_fp32:
      - second_pass.view      # its target is a difference of pixel coordinates
      - second_pass.distance  # its sums over all pixels, and its ε² of 1e-6

  optimizer: {name: adam, lr: 3.0e-3, weight_decay: 0.0, momentum: 0.9}
  schedule: {name: cosine, warmup_steps: 30, decay_from: 0.0, final_factor: 0.01, milestones: []}

trainer:
  steps: 1400
  batch_size: 4
  clip_norm: 5.0
  workers: null
  checkpoint_every: 175
  eval_every: null
