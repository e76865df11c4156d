# @package _global_
# A U-Net that reconstructs or restores images, trained with a VGG feature loss.
defaults:
  - override /data: photos

task:
  name: perceptual
  _target_: amp_zoo.tasks.perceptual.task.Perceptual
  _schema_: amp_zoo.tasks.perceptual.config.PerceptualConfig

  keep_fp32:
    - model.net.segmentation_head  # near white, bf16 has fewer levels than an 8-bit image
    - loss.gram  # the style term's sums over all pixels pass 65504

  model:
    # unet, unetplusplus, manet, linknet, fpn, pspnet, deeplabv3, deeplabv3plus, pan, upernet,
    # segformer, or dpt, whose encoder is a ViT
    architecture: unet
    encoder: resnet18   # any of segmentation-models-pytorch's, or tu-<a timm model>
    decoder: [32, 32, 32, 32, 16]  # widths, for the first three architectures
    weights: pretrained  # of the encoder: pretrained, random or a file

  loss:
    network: vgg16  # vgg16, vgg19, resnet18, resnet34 or resnet50; always frozen
    weights: pretrained  # pretrained, random or a file
    layers: null    # like [relu1_2, relu3_3] or [relu, layer2]; null is the usual four
    resize: null    # the side at which the network sees both images; null leaves them
    distance: l1    # l1 or smooth_l1, for all three terms
    feature_weight: 0.25  # VGG's features care little for colour; at 1 they drown the pixel term
    style_weight: 0.0  # of the features' Gram matrices
    pixel_weight: 5.0

  # Your own parts, each built by Hydra's instantiate; see docs/own_parts.md.
  network: null       # in place of `model`: +task.network._target_=mine.build
  extra_losses: null  # +task.extra_losses.edges._target_=mine.Edges +task.extra_losses.edges.loss_weight=0.1
  augment: null       # +task.augment._target_=torchvision.transforms.v2.RandomPhotometricDistort

  # The fraction of the run after which BatchNorm uses its running statistics. A small batch's
  # statistics hide its overall colour from the network, which then gets every image's a bit wrong.
  freeze_statistics_from: 0.4

  optimizer: {name: adam, lr: 2.0e-3, weight_decay: 0.0, momentum: 0.9}
  schedule: {name: cosine, warmup_steps: 20, decay_from: 0.0, final_factor: 0.01, milestones: []}

trainer:
  steps: 600
  batch_size: 4
  clip_norm: 10.0
  workers: null
  checkpoint_every: 250
  eval_every: null
