"""Flower's message API. FL4Health's Flower has none, so this is imported only when needed."""
