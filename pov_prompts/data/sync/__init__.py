"""Putting the recordings of several cameras on one clock, by their sound or their motion."""
