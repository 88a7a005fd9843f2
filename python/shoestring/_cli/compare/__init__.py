"""What `shoestring compare` measures and draws."""
