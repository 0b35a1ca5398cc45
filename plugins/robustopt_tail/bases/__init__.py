"""Base embeddings, for users who have none."""
