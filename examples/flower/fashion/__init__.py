"""A Flower app: a BatchNorm CNN on Fashion-MNIST."""
