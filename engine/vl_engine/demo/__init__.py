"""A tiny checkpoint that knows only drawn shapes, an adapter for it, and drawings to ask it about."""
