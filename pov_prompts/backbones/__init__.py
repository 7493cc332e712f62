"""Ready video models by name, at any frame count and size, with their heads and LoRA."""
