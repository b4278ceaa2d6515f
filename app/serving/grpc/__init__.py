"""The Open Inference Protocol v2 over gRPC. Imported only where a port is set for it."""
