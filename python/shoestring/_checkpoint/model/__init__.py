"""A checkpoint as tensors: which files are its model, and how sharded tensors fit together."""
