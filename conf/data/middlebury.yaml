# optic_flow: Middlebury's other-data/ and other-gt-flow/.
defaults:
  - common@_here_: flow

name: middlebury
