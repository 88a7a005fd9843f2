"""The loss that each method of data-parallel training reaches on a given number of bytes."""
