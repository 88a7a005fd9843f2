"""A node's side: it keeps a replica of the server's model, and packs its replies."""
