"""Safetensors weights to ONNX: built here where we know the network, else exported by PyTorch."""
