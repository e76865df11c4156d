# perceptual: a folder of images.
defaults:
  - common@_here_: pictures

name: images
