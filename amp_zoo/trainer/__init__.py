"""`Trainer`, and the five modes and the summary, which it shares with the command line."""
