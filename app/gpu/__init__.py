"""NVIDIA's driver and libraries, and decoding and resizing on the GPU."""
