"""A synthetic data set: two hands act on objects, seen by four fixed cameras and a head camera."""

from pov_prompts.data.demo.cameras import FIXED_VIEWS, HEAD_VIEW
from pov_prompts.data.demo.scene import NOUNS, VERBS
from pov_prompts.data.demo.writing import write_demo

__all__ = ["FIXED_VIEWS", "HEAD_VIEW", "NOUNS", "VERBS", "write_demo"]
