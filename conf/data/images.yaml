# perceptual: a folder of pictures.
defaults:
  - common@_here_: pictures

name: images
