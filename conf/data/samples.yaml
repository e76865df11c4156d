# optic_flow: real photos in synthetic layered motion; needs no files.
defaults:
  - common@_here_: flow

name: samples
val_samples: 128
max_side: 640
crop: [64, 64]
