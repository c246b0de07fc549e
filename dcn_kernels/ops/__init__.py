"""The public ops, one a file: its checks, its description as an `Op`, and the function that users call."""
