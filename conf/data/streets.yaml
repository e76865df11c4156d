# domain_adaptation: synthetic streets, from a clear day to fog at dusk; needs no files.
defaults:
  - common@_here_: domains

name: streets
size: [64, 96]
crop: [64, 96]
zoom: [1.0, 1.0]
