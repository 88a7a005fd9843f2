"""What Trainer, Accelerate and Lightning have in common when shoestring is attached to them."""
