"""Federated training on Fashion-MNIST in NumPy, for the demo, the examples and the benchmarks."""
