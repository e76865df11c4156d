# mask_rcnn: PNGImages/ with instance maps in PedMasks/.
defaults:
  - common@_here_: objects

name: penn_fudan
val_share: 0.25  # the last by name
