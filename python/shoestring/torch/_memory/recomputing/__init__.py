"""Makes a training step follow a plan: drops saved tensors, and recomputes them when needed."""
