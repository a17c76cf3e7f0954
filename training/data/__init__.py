"""The data pipeline: readers that produce `Example`s, splits, sampling, and batching."""
