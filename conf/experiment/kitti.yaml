# @package _global_
# optic_flow: the Sintel recipe with UFlow's changes for KITTI; for a GPU.
defaults:
  - sintel
  - override /data: kitti

task:
  loss:
    smoothness: {weight: 2.0, order: 2}
    occlusion: {method: forward_backward, start: 0.05}

data:
  crop: [320, 1024]
