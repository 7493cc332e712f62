"""Clip features and sentence embeddings: the inputs of long-video models."""
