"""Matching a checkpoint's files and tensors with those of its base."""
