"""The manifest, its migration, and the state of an output."""
