"""`amp_zoo.load`: open a trained run from Python, and predict with it."""
