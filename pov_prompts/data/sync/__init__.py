"""Putting the recordings of several cameras on one clock, by their sound or their motion."""

from pov_prompts.data.sync.clocks import Clock, synchronise

__all__ = ["Clock", "synchronise"]
