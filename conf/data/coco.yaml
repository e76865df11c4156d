# mask_rcnn, keypoint_rcnn: images with a COCO annotation file.
defaults:
  - common@_here_: objects

name: coco
