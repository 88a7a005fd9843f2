"""What `shoestring place` tabulates and draws."""
