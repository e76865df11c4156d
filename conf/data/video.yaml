# optic_flow: video files, or folders of frames.
defaults:
  - common@_here_: flow

name: video
val_samples: 8  # a whole frame costs as much as many training crops
max_side: 640
moving_crops: 0.75  # under a fixed camera, most random crops would hold no motion
