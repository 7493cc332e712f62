"""Adding a camera to a model."""
