# @package _global_
# Mask R-CNN: boxes and instance masks.
defaults:
  - common: rcnn
  - _self_
  - override /data: shapes

task:
  name: mask_rcnn
  _target_: amp_zoo.tasks.rcnn.task.MaskRcnn
  _schema_: amp_zoo.tasks.rcnn.config.MaskRcnnConfig

  # torchvision does its geometry in the dtype of whatever feeds it, so the feeders stay fp32.
  keep_fp32:
    - model.rpn.anchor_generator  # bf16 anchors are up to 7 px off at 800×1344
    - model.rpn.head.bbox_pred  # its dtype is that of the decoded proposals
    - model.rpn.head.cls_logits  # half scores tie, and top-k and NMS rank by them
    - model.roi_heads.box_predictor  # the same two reasons, for the final boxes
    - model.roi_heads.mask_predictor.mask_fcn_logits  # its dtype is that of the masks
