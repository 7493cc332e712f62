"""What a long-video model can learn: labelled videos, and each task's head, loss and metrics."""
