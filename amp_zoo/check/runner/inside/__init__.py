"""The part of the runner that lives in the script's processes.

It imports only the standard library, torch and NumPy, as the script's interpreter may have nothing
else. Every Python process that the script starts runs `startup`, which installs the hooks:

    python_files, native_files, commands   tell the runner before a file is changed (see `changes`)
    shared_memory                          tells it what to free at the end
    drafted                                lets Python read the files that `--patch` has edited
    trackers                               switches off W&B and its like

Only the script's own process, and the ranks that it spawns, go on to `watched` and import torch.
"""
