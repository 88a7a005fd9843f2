"""`Sync`, whose meetings overlap the next steps. The core has the method."""
