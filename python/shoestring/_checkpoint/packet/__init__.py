"""A checkpoint's packet: its manifest, and the way from files to it and back."""
