"""What `shoestring plan` reads and draws."""
