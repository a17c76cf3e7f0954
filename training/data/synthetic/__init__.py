"""Generated datasets, for training and testing offline."""
