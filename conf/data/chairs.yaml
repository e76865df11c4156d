# optic_flow: FlyingChairs.
defaults:
  - common@_here_: flow

name: chairs
