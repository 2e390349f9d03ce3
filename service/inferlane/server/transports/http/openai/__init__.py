"""OpenAI's routes for text models, and the rerank route of Cohere and Jina."""
