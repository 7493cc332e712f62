"""The method: prompts, bottleneck adapters, view heads, masking and losses."""
