"""Fits a training step into a budget of activation memory. `fit.py` is the entry point.

These words are used throughout:

- A *stage* is one of the modules that the model runs one after another.
- A *call* is one run of a stage's `forward`. A shared stage has several calls in a step.
- A call's *leaves* are its arguments, flattened. A *place* is an index among them.
- A *link* is a leaf that is an output of the call before. Only links can be dropped and recomputed.
- A *chain* gives the planner each stage's times and sizes. It may join several calls in one stage.
- A *stand-in* is a tensor that takes another's place for a while, so that the other stays as it is.
"""
