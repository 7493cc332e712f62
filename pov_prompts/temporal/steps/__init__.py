"""Dividing videos into steps by clustering their features, with no labels and no training."""
