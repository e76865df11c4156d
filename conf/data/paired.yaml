# perceptual: degraded pictures in input/, and their clean partners in target/.
defaults:
  - common@_here_: pictures

name: paired
