"""Wrapping, the wrapped model, and turning it into tensors and a config and back."""
