"""Whole jobs on long videos: from files to a saved model, scores and answers."""
