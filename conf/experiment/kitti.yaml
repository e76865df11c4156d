# @package _global_
# optic_flow: ARFlow on KITTI's multi-view frames, scored on the pairs that it leaves out; for a GPU.
#
# It departs from ARFlow as sintel.yaml does, and in these ways:
# - It does not pretrain on raw KITTI. sintel.yaml shows how to do that in a run of its own.
# - The second pass shifts a view further, and also changes its contrast and saturation.
# - The image edges that weight the second-order smoothness span two pixels.
defaults:
  - sintel
  - override /data: kitti

task:
  loss:
    smoothness:
      weight: 0.293  # the published 75, of a flow divided by the height of 256
      order: 2
  second_pass: {weight: 0.02, zoom: 1.4, rotation: 0.01, between_frames: 0.01}

data:
  multi_view: true
  max_side: 832  # with the crop, that resizes whole frames to 256×832
  crop: [256, 832]
