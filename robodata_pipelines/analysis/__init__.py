"""Reads a finished dataset: statistics, structural checks, findings and previews."""
