# The keys that all R-CNN layouts share.
root: null             # the images, or a DeepLabCut project
annotations: null      # coco: the JSON file
val_root: null         # coco: by default the same as root; deeplabcut: another project to score on
val_annotations: null  # coco: without it, a seeded split
val_share: 0.2
split_seed: 0
val_samples: null      # score at most this many images, evenly spaced
short_sides: null      # each training image is resized to one of these, like [256]; null fits it to the labels
test_short_side: null  # null is the largest of short_sides
max_side: null         # but a long side never passes this; null is 448, or more if the short side needs it
flip: true             # null: only if keypoints are named as left and right
group_by_aspect: true  # batch images of like shape, so that little is padded
skip_empty: false      # coco: do not train on images without objects
min_keypoints: 0       # coco: nor on those with fewer labelled keypoints
kpt_oks_sigmas: null   # one for each keypoint; null is COCO's for its names, else 0.05
crowds_as_objects: false  # coco: train and score on iscrowd=1, with which some tools mark brush masks
white_level: null      # the value of white in 16-bit, 32-bit or float files, such as 4095 for 12 bits
ignore_exif: null      # whether the labelling tool did; null finds out from the labels' sizes
label_values: null     # penn_fudan: whether a palette's indices or greys are the ids; null finds out
