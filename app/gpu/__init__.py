"""The tuned CUDA path: half precision, graph replay, hardware decoding and resizing."""
