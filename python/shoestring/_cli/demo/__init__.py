"""What `shoestring demo` prints and draws."""
