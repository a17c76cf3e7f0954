"""One reader for each file format and directory layout."""
