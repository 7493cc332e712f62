"""Whole jobs, from a manifest to a run folder and back to predictions."""
