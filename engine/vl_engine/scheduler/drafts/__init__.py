"""Speculative decoding: guesses at the next tokens, and the choice of how many are worth checking. No tensors."""
