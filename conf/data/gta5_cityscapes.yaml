# domain_adaptation: GTA5/ and Cityscapes/, as they are downloaded.
defaults:
  - common@_here_: domains

name: gta5_cityscapes
source: GTA5
target: Cityscapes
validation: Cityscapes
size: [1024, 2048]
crop: [512, 896]
zoom: [0.537, 1.611]  # widths of 1100 to 3300 px
