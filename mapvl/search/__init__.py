"""Search of the images in a directory."""
