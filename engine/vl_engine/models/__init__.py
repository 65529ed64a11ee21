"""A folder for each model family, what the families share, and the registry."""
