"""How many cores this process may keep busy."""


def usable_cores() -> int:
    """It heeds the process's affinity and a container's CPU quota. torch and `os` count cores that the quota denies."""
    import joblib  # the children that read inputs import this module, and never call this

    return joblib.cpu_count()
