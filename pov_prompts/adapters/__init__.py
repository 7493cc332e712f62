"""Adapters in folders and on the Hub."""
