"""The engine as its caller sees it: the supervisor of its processes, and the detokeniser of its output."""
