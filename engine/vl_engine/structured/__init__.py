"""Structured output: grammars, schemas, token filters and reasoning, each as a mask of the next tokens."""
