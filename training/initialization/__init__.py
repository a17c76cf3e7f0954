"""The model and processor that a run starts from."""
