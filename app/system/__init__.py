"""What the machine offers: CPUs, memory and the cache."""
