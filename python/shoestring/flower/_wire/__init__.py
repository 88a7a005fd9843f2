"""What the server and the nodes share: how a model travels, and what its arrays mean."""
