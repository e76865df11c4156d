"""Check a script that we did not write: `python -m amp_zoo.check` and `amp_zoo.watch`.

runner/      the parent process: starts the script, protects its files, and always reports
watcher      in the script's process, sets `amp_zoo.probe` and the rules to work
rules/       follow the probe's events, and return findings, notes and gaps
examiner     compares a recorded pass with fp32, by means of `amp_zoo.diagnosis`
cures/       turns a finding and its `clues` into edits of the script
port/        forecasts AMP for an fp32 script, and adds it
record       keeps what the rules return, and decides the status of the `report`
"""
