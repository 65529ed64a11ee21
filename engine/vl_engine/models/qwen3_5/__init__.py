"""Qwen3.5, 3.6 and 3.8: one architecture, in which three layers in four keep a recurrent state in place of KV."""
