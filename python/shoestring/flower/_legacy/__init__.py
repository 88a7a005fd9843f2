"""Both sides in Flower's legacy API, on which FL4Health is built."""
