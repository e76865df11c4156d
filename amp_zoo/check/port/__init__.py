"""Bring AMP to an fp32 script: the forecast, and the parts of `--port`.

In the script's process:
    rules                       which of the following listen to a run
    forecast                    estimates how the fp32 step would fare in fp16 and bf16
    survey                      notes which statements compute the loss, and which train
    plan                        turns that into edits, with:
        layout                  the survey's lines as statements, each on a line of its own
        autocast, refused_ops   the blocks, and the ops that would raise inside them
        scaling, checkpoints    the GradScaler and its state
    curves, updates, timing     the seed and the losses, the skipped steps, the step times

In the runner, whose `porting.py` starts the runs. These do not import torch:
    results, wording            the data, and its text
    gap, tensorboard            judge the curves, and write them
"""
