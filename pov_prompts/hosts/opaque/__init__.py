"""Opaque models: those of no known family, which run through their own `forward`.

They take no prompts, but each view can have a head that corrects the output.
"""
