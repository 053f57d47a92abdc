"""The public functions. Those that write a dataset choose a source and a writer, and call `build`."""
