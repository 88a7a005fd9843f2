"""One module for each command: it reads the flags, calls the library and prints the result."""
