"""Running an output head and its loss in chunks, so that whole logits never exist."""
