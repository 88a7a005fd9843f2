"""A communication hook for DistributedDataParallel."""
