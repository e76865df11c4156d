"""With this folder on PYTHONPATH, every Python process, subprocesses too, finds the stand-in."""

import standin

if standin.obstacle() is None:
    standin.install()
