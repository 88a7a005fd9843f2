"""The `shoestring` command. It is the only part of the package that prints."""
