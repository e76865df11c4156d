# keypoint_rcnn: a DeepLabCut project, with labeled-data/*/CollectedData_*.csv.
defaults:
  - common@_here_: objects

name: deeplabcut
flip: null
augment:             # null is none
  rotation: 30.0     # the largest, in degrees
  zoom: [0.8, 1.25]
  blur: 2.5          # the largest sigma, in the file's pixels
  brightness: 0.2    # the largest change, as a fraction
