# @package _global_
# optic_flow: ARFlow (Liu et al., 2020) on Sintel, with its network, losses and second pass; for a GPU.
#
# It departs from ARFlow in these ways:
# - The second pass has no squeeze, vertical flip, noise, gamma, blur or synthetic occlusion. It
#   shifts a view as far as its zoom allows.
# - The occlusion mask weights each term's map, and not the images.
# - It does not pretrain on the raw film. These two runs do that:
#     python -m amp_zoo experiment=sintel data=video data.root=film.mkv data.max_side=null \
#       output_dir=outputs/film
#     python -m amp_zoo experiment=sintel data=sintel data.root=Sintel checkpoint=outputs/film \
#       task.loss.census_from=0 task.second_pass.start=0
defaults:
  - override /task: optic_flow
  - override /data: sintel

task:
  model:
    name: arflow
    pwc_lite:
      pyramid: [16, 32, 64, 96, 128, 192]
      decoder: [128, 128, 96, 64, 32]
      context: [128, 128, 128, 96, 64, 32]
      radius: 4
  loss:
    scales: null  # the four finest, equally
    # For 50,000 steps, 0.15 L1 + 0.85 (1 − SSIM) / 2. Then the census loss alone.
    charbonnier: {weight: 0.15, epsilon: 1.0e-6, alpha: 0.5}
    ssim: {weight: 0.425, radius: 1, sigma: null}
    census: {weight: 1.0, radius: 1, robust: false}
    census_from: 0.05
    smoothness:
      weight: 0.0651  # the published 50, halved, of a flow divided by the crop's height of 384
      order: 1
      edge_sharpness: 10.0
      epsilon: 1.0e-6
    occlusion: {method: range_map, start: 0.0, threshold: 0.2}
  second_pass:
    method: transform
    weight: 0.01
    start: 0.05
    ramp: 0.0
    zoom: 1.5
    rotation: 0.2
    between_frames: 0.015
  optimizer: {name: adam, lr: 1.0e-4, weight_decay: 1.0e-6}
  schedule: {name: constant, warmup_steps: 0}

data:
  crop: [384, 832]
  colour_jitter: 0.0  # only the second pass is recoloured

trainer:
  steps: 1000000
  batch_size: 4
  clip_norm: null
  workers: null
  checkpoint_every: 2000
  eval_every: 20000
  log_every: 100
