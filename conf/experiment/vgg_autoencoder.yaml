# @package _global_
# perceptual: reconstruct images from VGG16's features alone, with smooth L1, at 224 px.
# No pixel term stands in for the feature term: if that fails, nothing is learned.
defaults:
  - override /task: perceptual

task:
  loss:
    network: vgg16
    weights: pretrained  # fail without them, since nothing else would be left to learn from
    layers: [relu1_2, relu2_2, relu3_3, relu4_3]
    resize: 224
    distance: smooth_l1
    feature_weight: 1.0
    style_weight: 0.0
    pixel_weight: 0.0
  freeze_statistics_from: 0.1  # one image's statistics hide its colour from the network

# Crops of the size that VGG sees. Some runs of this length end in wrong colours, in fp32 too;
# see docs/perceptual.md.
data:
  crop: [224, 224]

trainer:
  steps: 1600
  batch_size: 1
  eval_every: 200
