"""Queues, decoders and the one batcher, behind the `Engine` protocol."""
