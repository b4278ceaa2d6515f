"""Convolutional networks on cuDNN's fused calls, without an ONNX Runtime session."""
