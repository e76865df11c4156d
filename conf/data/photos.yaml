# perceptual: twelve real photos, three of them held out; needs no files.
defaults:
  - common@_here_: pictures

name: photos
max_side: 320
colour_jitter: 0.4  # four of the nine training photos are grey
