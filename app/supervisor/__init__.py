"""The processes of `classify serve`."""
