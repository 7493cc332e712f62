"""Errors, files and progress: what any program needs."""
