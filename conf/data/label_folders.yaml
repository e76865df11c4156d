# domain_adaptation: source, target and validation folders with images/ and labels/.
defaults:
  - common@_here_: domains

name: label_folders
