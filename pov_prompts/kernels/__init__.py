"""Faster forms of stock operations."""
