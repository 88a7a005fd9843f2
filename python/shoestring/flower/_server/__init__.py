"""The server's side: it patches the nodes' replicas, and reads their replies."""
