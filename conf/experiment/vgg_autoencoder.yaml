# @package _global_
# perceptual: reconstruct images from VGG16's features alone, with smooth L1.
# No pixel term stands in for the feature term: if that fails, nothing is learned.
defaults:
  - override /task: perceptual

task:
  model:
    decoder: [32, 32, 16]  # with five levels a crop ends as one pixel, and whole images can blow up
  loss:
    network: vgg16
    weights: pretrained  # fail without them, since nothing else would be left to learn from
    layers: [relu1_2, relu2_2, relu3_3, relu4_3]
    distance: smooth_l1
    feature_weight: 1.0
    style_weight: 0.0
    pixel_weight: 0.0

# These features care little for colour. On a photo's own mild colours the network learns
# brightness and one axis of colour, and stalls: orange is grey, and blue is purple. So each crop
# gets strong colours of its own.
data:
  crop: [32, 32]
  colour_jitter: 0.9

trainer:
  steps: 1600
  batch_size: 8
  eval_every: 200
