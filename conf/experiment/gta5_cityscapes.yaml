# @package _global_
# domain_adaptation: the paper's recipe, which published mIoU 0.537 after stage 1 and 0.575 at the end.
#
# It departs from the reference in these ways:
# - distil1's new student starts from ImageNet weights. The published figures need SimCLRv2's, in a
#   file with torchvision's keys.
# - A stage hands on its last weights. The reference hands on those that scored best on the
#   validation data, which flatters its figures.
# - The backbone takes one update at three times the rate, and not three that share a momentum.
# - Distillation's target is the flip-averaged prediction on the whole image, warped into the strong
#   view. Its KL divergence takes log-probabilities.
# - The EMA teacher is in evaluation mode, and an empty mask gives a loss of 0.
# - A class has no prototype, and gets no pseudo-label, until the teacher has predicted it.
# - Target images are drawn with replacement, and the regulariser leaves out padding.
# - The learning rate is up to 3% above the reference's curve.
# - Maps are resized with align_corners=False, to agree with the views.
defaults:
  - override /task: domain_adaptation
  - override /data: gta5_cityscapes

task:
  stages: [warmup, soft_labels, prototypes, stage1, distil1, distil2]
  model:
    name: deeplabv2
    weights: pretrained
    weights_tag: tv_in1k
    restart_weights: pretrained  # the paper's are SimCLRv2's: give them as a file
    discriminator: reference
    discriminator_width: 64
  class_balance: 0.0
  # In the warm-up and in distillation, the reference lists the backbone three times in its
  # optimiser. So the backbone learns at three times the stated rate, and the head at ten times.
  warmup:
    share: 1.0
    lr_factor: 7.5
    head_lr_factor: 3.333333
    statistics: frozen
    train_scale_and_shift: false
    adversarial_start: 0.0
  stage1:
    share: 1.0
    lr_factor: 1.0
    head_lr_factor: 1.0
    statistics: all
    ce_weight: 0.1
    reverse_ce_weight: 1.0
    regulariser_weight: 0.1
    consistency_weight: 10.0
    strong_label_weight: 0.0
    teacher_momentum: 0.999
    prototype_momentum: 0.9999
  distil: {share: 1.0, lr_factor: 18.0, head_lr_factor: 3.333333, statistics: all, threshold: 0.95}
  optimizer: {name: sgd, lr: 1.0e-4, weight_decay: 2.0e-4, momentum: 0.9}
  # The reference decays over 90,000 steps, and so has 0.34 left when a stage ends.
  schedule: {name: poly, warmup_steps: 0, final_factor: 0.34}

trainer:
  steps: 249900  # each of four stages draws 84 × 2975 target images
  batch_size: 4
  workers: null
  checkpoint_every: 1000
  eval_every: 2500
  log_every: 20
