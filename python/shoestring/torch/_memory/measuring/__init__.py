"""Runs the model on a sample to learn its times and sizes, and leaves both as they were."""
