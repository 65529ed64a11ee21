"""A mixture of experts: its sizes, its tensors on disk, and the layer."""
