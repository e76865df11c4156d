"""Image and video readers, augmentation and sample data for all tasks. It imports no task."""
