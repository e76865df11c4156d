# optic_flow: MPI Sintel.
defaults:
  - common@_here_: flow

name: sintel
