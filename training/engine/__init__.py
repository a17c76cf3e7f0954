"""The training loop: the trainer, gradient caching, hardware settings, checkpoints and resuming."""
