"""Settings, and reading them from flags, variables and a file."""
