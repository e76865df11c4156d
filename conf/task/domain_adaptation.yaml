# @package _global_
# ProDA: adapt a segmentation network from a labelled source to an unlabelled target.
defaults:
  - override /data: streets

task:
  name: domain_adaptation
  _target_: amp_zoo.tasks.domain_adaptation.task.DomainAdaptation
  _schema_: amp_zoo.tasks.domain_adaptation.config.AdaptationConfig

  # Any of these, in this order, which is the paper's. After warmup, batch_norm may be added.
  # batch_norm, soft_labels and prototypes take no steps.
  stages: [warmup, soft_labels, prototypes, stage1, distil1, distil2]

  keep_fp32:
    - carry        # warps maps between views: a half sampling grid is off by pixels
    - class_means  # averages over all pixels of an image
    - prototypes   # |f|² − 2 f·η + |η|² cancels, and rounding changes which is nearest
    - rectifier    # small soft labels lose their range
    - loss.*

  model:
    name: resnet18         # or resnet101, deeplabv2 (the paper's), dinov2_small, _base, _large, or smp
    architecture: null     # smp: any of segmentation-models-pytorch's, like fpn or segformer
    encoder: null          # smp: any of its encoders, like resnet34 or tu-convnext_tiny
    weights: pretrained  # of the backbone: pretrained, random or a file
    weights_tag: a1_in1k   # which of timm's ResNets; tv_in1k are torchvision's
    restart_weights: null  # distil1 starts a new student from these; null goes on with the old
    discriminator: light   # at ¼ resolution; or reference: at full resolution, and with ReLU
    discriminator_width: 16

  # Parts of your own; see docs/own_parts.md. Of `model`, a network uses only the weights' files
  # and the discriminator.
  network: null       # +task.network._target_=mine.build +task.network.width=8
  extra_losses: null  # +task.extra_losses.dice._target_=mine.dice +task.extra_losses.dice.loss_weight=0.1
  augment: null       # +task.augment._target_=torchvision.transforms.v2.RandomPhotometricDistort

  class_balance: 0.5  # cross-entropy weights a class by its frequency in the source, to the power of −this
  balance_pseudo_labels: true  # false weights the source's labels alone

  warmup:
    share: 0.5           # of trainer.steps, relative to the other stages that run
    lr_factor: 1.0       # times optimizer.lr
    head_lr_factor: 3.0  # and this again, for all above the backbone
    statistics: source   # what BatchNorm statistics follow: source, target (its weak view), all or frozen
    source_weight: 1.0
    adversarial_weight: 0.01
    adversarial_start: 0.8  # the fraction of the warm-up that is on the source alone
    discriminator_lr: 1.0e-4
    train_scale_and_shift: true  # BatchNorm's

  stage1:
    share: 0.3
    lr_factor: 0.2
    head_lr_factor: 1.0
    statistics: target
    source_weight: 1.0
    rectify: true     # prototypical denoising; false trains on the soft labels as they are
    temperature: 1.0  # of the softmax over distances to the prototypes
    threshold: 0.0    # pseudo-labels of lower confidence are ignored
    ce_weight: 0.1
    reverse_ce_weight: 1.0
    regulariser_weight: 0.1
    consistency_weight: 10.0  # structure learning, between the weak and the strong view
    strong_label_weight: 0.0  # cross-entropy with the pseudo-labels, on the strong view
    teacher_momentum: 0.99    # of the EMA teacher (the momentum encoder)
    prototype_momentum: 0.99

  distil:  # distil1 and distil2 each
    share: 0.1
    lr_factor: 0.2
    head_lr_factor: 1.0
    statistics: target
    source_weight: 1.0
    threshold: 0.6  # the paper has 0.95, at which a short run forgets its small classes
    ce_weight: 1.0
    kl_weight: 1.0

  optimizer: {name: adamw, lr: 5.0e-4, weight_decay: 0.01, momentum: 0.9}
  # It starts again in each stage.
  schedule: {name: poly, warmup_steps: 10, decay_from: 0.0, final_factor: 0.0, milestones: []}

trainer:
  steps: 400
  batch_size: 4
  workers: null
  checkpoint_every: 250
  eval_every: null
