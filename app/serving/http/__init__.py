"""HTTP: middleware, request bodies and each protocol's routes."""
