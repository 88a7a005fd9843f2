"""Fitting a training step into a budget of activation memory."""
