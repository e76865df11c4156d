# mask_rcnn: synthetic overlapping shapes on real photos; needs no files.
defaults:
  - common@_here_: objects

name: shapes
short_sides: [128]
test_short_side: 128
