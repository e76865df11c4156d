"""Turn a finding into edits of the script's source.

    choosing     the cures for each kind of finding, the smallest first; read this first
    landmarks    the lines at which the script calls its model, its scaler and so on
    source       finds the code at such a line, and makes edits to it
    edits        applies edits to a text, and shows them

`islands`, `dtypes`, `loop`, `scaler` and `frameworks` hold the cures. All write plain torch.
"""
