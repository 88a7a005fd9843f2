"""Files and folders in and out of packets. Nothing here prints: it returns notes for the caller.

`packing`, `unpacking` and `averaging` are the entry points. They are built on these subpackages,
each of which uses only those before it:
`files`, `containers`, `model`, `base`, `writing`, `packet`.
"""
