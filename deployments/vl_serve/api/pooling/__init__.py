"""Embeddings and reranking, in the forms of OpenAI, vLLM, Cohere and Jina."""
