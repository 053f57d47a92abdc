"""Every option, and the files and arguments that give them."""
