"""Observe a training script from inside its process, without running any of its Python twice.

    hooks        wraps torch's calls (autocast, backward, the scaler's, ...), and makes `events`
    module_calls wraps the calls of modules likewise
    recorder     a dispatch mode that sees each op, and feeds the next two
    twins        computes each op in fp32 too, so that every half value has a true value beside it
    tape         keeps the ops of a step, for `diagnosis/` to run again in other precisions
    fake_cuda/   lets a script that insists on CUDA run on the CPU, under the emulation

`calls`, `frames` and `names` say where an op comes from: its module, its line, and what the script
calls that module. `ops` and `attention` know how to run an op in fp32, and `reads` which ops
look at a result. `steps` counts the steps, and `memory` the bytes.
"""
