# keypoint_rcnn: synthetic jointed figures on real photos; needs no files.
defaults:
  - common@_here_: objects

name: figures
short_sides: [128]
test_short_side: 128
