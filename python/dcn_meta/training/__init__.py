"""Settings, the training loop, run folders and evaluation. Each is imported from its own module."""
