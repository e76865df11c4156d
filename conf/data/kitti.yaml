# optic_flow: KITTI 2015.
defaults:
  - common@_here_: flow

name: kitti
