"""What a version records of itself: the root, the index and the episode lists, and how older formats are opened."""
