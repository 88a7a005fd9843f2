"""A Flower app: federated LoRA, where each node trains a rank of its own."""
