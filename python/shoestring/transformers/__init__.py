"""Training under Hugging Face's Trainer on a byte budget, from one line."""

from shoestring.transformers._attach import attach
from shoestring.transformers._publish import Publish

__all__ = ["Publish", "attach"]
