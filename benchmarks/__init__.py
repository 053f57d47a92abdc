"""Times robodata against the newest lerobot, on the same input and cores. Run it with `make bench`."""
