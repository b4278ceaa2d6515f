"""What is read from a model's outputs."""
