"""Baseline JPEG on the CUDA cores, equal to libjpeg-turbo bit for bit. docs/decoding.md describes the stages."""
