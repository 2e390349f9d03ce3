"""The tasks that read a text once: embedding, reranking and classification."""
