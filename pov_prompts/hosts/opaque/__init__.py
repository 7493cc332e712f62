"""Models of no known family. They run whole and take no prompts, but their views can own heads."""
