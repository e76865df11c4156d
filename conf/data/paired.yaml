# perceptual: degraded images in input/, and their clean partners in target/.
defaults:
  - common@_here_: pictures

name: paired
max_side: null  # shrinking would smooth away the very noise or blur that is to be undone
