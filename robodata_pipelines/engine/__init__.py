"""Builds every output: compare the source with what is published, check the changes, make the parts, and commit."""
