"""Back ends built on ONNX Runtime's providers."""
