"""Keeping ranks in step: the channel between them, the DDP hook and DiLoCo."""
