"""Ready video models, by name, at any frame count and size."""

from pov_prompts.backbones.load import load_backbone, load_base

__all__ = ["load_backbone", "load_base"]
