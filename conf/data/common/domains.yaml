# The keys that all domain adaptation layouts share.
root: null
source: source          # these three folders are below the root, unless they are absolute
target: target
validation: validation
class_names: []         # label_folders: the names of the ids 0, 1, ...
ignore_index: 255       # label_folders: the id of unlabelled pixels
val_samples: null       # score at most this many images, evenly spaced
size: [180, 240]        # images are scaled to cover this height and width; give it the target's shape
crop: [176, 224]        # height and width of a view
zoom: [1.0, 1.25]       # the range of a random zoom before the crop
match_tones: 0.0        # the fraction of source images that get a target image's histograms
white_level: null       # the value of white in 16-bit, 32-bit or float files, such as 4095 for 12 bits
ignore_exif: null       # whether the labelling tool did; null finds out from the label maps' sizes
label_values: null      # whether a palette's indices or greys are the ids; null finds out
