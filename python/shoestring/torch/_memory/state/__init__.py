"""Saves and restores the Python state that a forward pass can reach.

`snapshot` undoes a whole forward pass, in place. `copying` and `swapping` give one stage its old
state for a recomputation. Both ask `writers` which writes are another thread's, and keep those.
"""
