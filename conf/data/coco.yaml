# mask_rcnn, keypoint_rcnn: pictures with a COCO annotation file.
defaults:
  - common@_here_: objects

name: coco
