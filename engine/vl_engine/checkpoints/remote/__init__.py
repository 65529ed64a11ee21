"""Downloading a checkpoint into this machine's cache, in a folder that is named after its revision."""
