# The keys that all perceptual layouts share.
root: null
val_root: null         # more files in the same layout; without it, a seeded split
val_share: 0.1
split_seed: 0
val_samples: 32        # score at most this many images, evenly spaced
input_folder: input    # paired: the degraded images, below the root
target_folder: target  # paired: the clean ones, under the same names
max_side: 1024         # larger images are shrunk to train and score, never to predict
crop: [64, 64]         # height and width of a training sample
zoom: [1.0, 1.0]       # the range of a random zoom before the crop
colour_jitter: 0.0     # recolours input and target alike
white_level: null      # the value of white in 16-bit, 32-bit or float files, such as 4095 for 12 bits
cache_megabytes: 512   # decoded images that each loading process keeps

# The degradation to undo. With none, the task is to reconstruct.
blur: 0.0       # a Gaussian's sigma, in pixels
downscale: 1.0  # shrink by this factor, then enlarge again
noise: 0.0      # Gaussian noise, as a fraction of white
