"""What `classify serve` adds around the engine: processes, limits, metrics and other protocols."""
