"""Writing tensors to files: into known places, like another checkpoint, or in a new format."""
