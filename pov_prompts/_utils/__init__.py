"""General helpers for errors, files and progress, which know nothing of models or video."""
