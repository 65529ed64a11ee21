"""Tool calls: the tools that a request offers, and each format in which a model writes its calls."""
