"""View prompts for video transformers."""
