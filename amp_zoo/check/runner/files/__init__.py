"""An undo log for the files that a checked script changes.

    protect    sets a file aside before the script changes it
    restore    puts all back, and moves what the script wrote into one folder
    log        the database of both, which all checks of one user share
    versions   saves one file, and tells whether another process has changed it
    shell      finds the paths that a command may change, from what `programs` knows of each

The old file itself is kept, under a second name (a hard link), and the script gets a copy in its
place. So setting aside costs little, and a job that has the old file open keeps writing to it.
"""
