"""Manifests, decoding, augmentation, importers and the demo scene."""
