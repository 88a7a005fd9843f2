"""Files as bytes: mapping them, listing a folder, and the ranges in which tensors lie."""
