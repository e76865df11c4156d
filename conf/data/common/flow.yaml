# The keys that all optic flow layouts share.
root: null
val_root: null        # more files in the same layout, to score on
val_share: 0.1        # video without val_root: the fraction held out, at each clip's end
val_samples: null     # score at most this many pairs, evenly spaced
max_side: null        # larger frames are shrunk for the network; flow comes back at full size
crop: null            # height and width of a training sample; null is chosen from the motion in the frames
zoom: [1.0, 1.0]      # files: the range of a random zoom before the crop
moving_crops: 0.0     # files: the fraction of crops that are placed where the frames differ
colour_jitter: 0.2    # changes what the network sees, never what the loss compares
max_motion: 6.0       # samples: a layer's largest shift, in pixels a frame
multi_view: false     # kitti: train on both cameras' multi-view frames, without those around the scored pair
white_level: null     # the value of white in 16-bit, 32-bit or float files, such as 4095 for 12 bits
cache_megabytes: 512  # files: decoded frames that each loading process keeps
