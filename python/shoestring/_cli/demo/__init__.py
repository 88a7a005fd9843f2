"""Federated training on Fashion-MNIST in NumPy, for `shoestring demo`."""
