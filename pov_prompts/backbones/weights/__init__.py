"""A backbone's weights: their names, what has changed in them, their head, and LoRA."""
