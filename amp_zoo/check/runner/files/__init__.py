"""An undo log for the files that a checked script changes.

    protect    sets a file aside before the script changes it
    restore    puts all back, and moves what the script wrote into one folder
    log        the database of both, which all checks of one user share
    versions   saves one file, and tells whether another process has changed it
    shell      finds the paths that a command may change, from what `programs` knows of each

The old file itself is kept, under a second name (a hard link), and the script gets a copy in its
place. So setting aside costs little, and a job that has the old file open keeps writing to it.

Limits:
- Only the native writers in `inside/native_files.py` are seen, and no remote store. Nor is a path
  that a program finds by itself, as `make` does. A Python without our hooks, as under `-I` or
  `env -i`, counts as an unknown program, for which `programs` copies only small paths.
- Another process's write is taken for the script's if it goes into a file that the script has open,
  or into a folder that one of its commands is working on. Python's logs are told apart.
- To change part of a large file copies all of it, and so does opening an SQLite database without
  `mode=ro`. The file's other hard links do not show the change.

The check's folder has the script's work in `files`, with paths outside the working folder under
`_outside`. If another process has overwritten a file meanwhile, the older one is in `replaced`.
After a kill, and until the next check, the user's files wait in `versions.SAVED` folders.
"""
