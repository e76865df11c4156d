"""Check a training loop that we did not write: `python -m amp_zoo.check` and `amp_zoo.watch`.

There are three layers.

    fake_cuda/   lets a script that insists on CUDA run on the CPU, under the emulation
    taps         turns torch's calls (autocast, backward, the scaler's, ...) into `events`
    rules/       follow the events, and write findings and notes into the `journal`
    replay/      records the forward pass, so that `diagnosis/` can run it again

`watcher` puts these together, and `report` is the result. `names` finds what the script calls its
objects. The command is `__main__`, with `script` and `ranks`.
"""
