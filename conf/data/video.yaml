# optic_flow: video files, or folders of frames.
defaults:
  - common@_here_: flow

name: video
val_samples: 16
max_side: 640
