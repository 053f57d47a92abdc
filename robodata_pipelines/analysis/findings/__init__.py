"""Data that loads but would spoil training."""
