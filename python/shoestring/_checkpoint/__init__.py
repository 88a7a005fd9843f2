"""Files and folders in and out of packets. Nothing here prints: what it has to say, it returns."""
