"""The file formats that hold recordings."""
