"""The long-video networks, and predicting with, scoring, saving and loading them."""
