"""One module for each public function. Those that write a dataset choose an input and transforms, and call `build`."""
