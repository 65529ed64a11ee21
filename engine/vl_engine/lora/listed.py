"""Chooses among the adapters of `lora_modules` and checks them, before a model loads."""

from contextlib import closing

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_engine.lora.store import AdapterStore


def with_one_adapter(settings: EngineSettings, name: str | None) -> EngineSettings:
    """Keeps in `lora_modules` only the adapter that the job uses: the one of this name, or the only one."""
    listed = ", ".join(settings.lora_modules) or "none"
    if name is None and len(settings.lora_modules) > 1:
        raise StartupError(f"A job uses one adapter, and lora_modules lists {listed}. Choose one with --lora.")
    if name is not None and name not in settings.lora_modules:
        raise StartupError(f"No adapter has the name {name!r}; lora_modules lists {listed}. Add {name}=PATH to it.")
    return settings if name is None else settings.replace(lora_modules={name: settings.lora_modules[name]})


def check_adapters(settings: EngineSettings) -> dict[str, str]:
    """The digest of each one's tensors, by its name. Raises StartupError for one that cannot be served."""
    if not settings.lora_modules:
        return {}
    with closing(AdapterStore(Checkpoint.from_settings(settings), settings)) as store:
        return {adapter.name: adapter.digest.hex() for adapter in store.add_listed()}
