"""The one pooling-attention step that serves every MViT."""
