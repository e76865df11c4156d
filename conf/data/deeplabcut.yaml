# keypoint_rcnn: a DeepLabCut project, with labeled-data/*/CollectedData_*.csv.
defaults:
  - common@_here_: objects

name: deeplabcut
flip: null
