"""Run a script in a child process, so that a check does no harm and always ends with a report.

    run          the whole check, from start to report; read this first
    supervisor   answers the script's processes, and decides when to end them
    server       the socket on which they ask
    processes    starts the script, and ends all that it started
    watchdog     cleans up if the runner itself is killed
    reports      makes one report of what the processes sent; `ranks` does so under torchrun
    patching     tries cures on `drafts` of the script; `interpreter` answers --python
    files/       the undo log, which puts the user's files back
    inside/      all that runs in the script's processes

The runner's own process never imports torch.
"""
