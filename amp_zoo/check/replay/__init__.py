"""Record a script's forward pass, and run it again as a function that can be diagnosed.

`recorder` sees the calls, with `mode` and `functions`, and writes them onto the `tape`.
`replay` runs those that a result depends on, `sandbox` keeps that from touching the script, and
`examination` measures with it.
"""
