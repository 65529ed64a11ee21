"""The service's settings, and `Settings`, which splits one flat mapping into all the groups."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from vl_engine.config.declaration import (
    Declared,
    all_problems,
    integer,
    non_negative,
    one_of,
    setting,
    suggestion,
    switch,
    text,
    words,
)
from vl_engine.config.peer_flags import PEER_FLAGS
from vl_engine.config.settings import EngineSettings
from vl_engine.errors import StartupError
from vl_serve.fleet.settings import FleetSettings


def _origins(value: Any) -> tuple[str, ...]:
    """Words, or the JSON list that vLLM's flag takes."""
    return tuple(origin for word in words(value) if (origin := word.strip('[]"/')))


def _path_prefix(value: Any) -> str:
    """With a slash before it and none after, however it was typed."""
    path = str(value).strip("/")
    if not isinstance(value, str) or not re.fullmatch(r"[\w.~/-]*", path, re.ASCII):
        raise ValueError("must be a path of letters, digits and -._~, such as /models/qwen")
    return path and f"/{path}"


def _port(value: Any) -> int:
    if not str(value).isdecimal() or int(value) > 65535:
        raise ValueError("must be a whole number from 0 to 65535")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(Declared):
    """The settings of the HTTP API, which batch jobs share."""

    served_model_name: tuple[str, ...] = setting(
        (), words, "The names that requests may give as `model`. Default: the `model` setting.", "--model-name"
    )
    max_body_bytes: int = setting(192 * 2**20, integer(), "The largest request body, or line of a batch file.")
    max_json_depth: int = setting(64, integer(), "How deep a request's arrays and objects may nest.")
    max_json_items: int = setting(
        2_000_000, integer(), "The most values in a request, counted by its commas and opening brackets."
    )
    max_prompts: int = setting(1024, integer(), "The most answers to one list of prompts: its length times `n`.")
    share_cache_between_keys: bool = setting(
        False, switch, "Lets requests with different API keys reuse each other's cached prompts and images."
    )
    allow_unauthenticated: bool = setting(
        False,
        switch,
        "Lets a server without API keys answer other machines, as behind a gateway that checks its callers. "
        "A `--host` other than loopback implies it.",
    )
    allowed_origins: tuple[str, ...] = setting(
        (), _origins, "The web origins whose pages may call the API (CORS). `*` allows all."
    )
    root_path: str | None = setting(
        None, _path_prefix, "The path under which a proxy offers the API. Routes answer with it and without."
    )


@dataclass(frozen=True, kw_only=True)
class LaunchSettings(Declared):
    """What `vl-serve serve` takes in place of a Serve config's own keys."""

    host: str = setting("127.0.0.1", text, "The address of the HTTP port. No other port follows it.", "--server-name")
    port: int = setting(8000, _port, "The HTTP port. 0 picks a free one.", "--server-port")
    data_parallel_size: int = setting(1, integer(), "The number of engine replicas.", "-dp", "--dp")
    shutdown_timeout_s: float = setting(
        20.0, non_negative, "How long open requests may go on after SIGTERM or Ctrl-C.", "--shutdown-timeout"
    )
    ssl_certfile: str | None = setting(None, text, "A PEM file of the certificate chain. With it the port is HTTPS.")
    ssl_keyfile: str | None = setting(None, text, "A PEM file of the private key, unless `ssl_certfile` holds it.")
    ssl_ca_certs: str | None = setting(None, text, "A PEM file of the authorities that sign clients' certificates.")
    ssl_cert_reqs: str = setting(
        "none",
        one_of("none", "optional", "required", **{"0": "none", "1": "optional", "2": "required"}),
        "Whether clients must show a certificate: `none`, `optional` or `required`, or 0, 1 or 2.",
    )
    ssl_ciphers: str | None = setting(None, text, "The ciphers for TLS 1.2, in OpenSSL's format.")
    enable_ssl_refresh: bool = setting(False, switch, "Reads the certificate files again when they change.")


@dataclass(frozen=True)
class Settings:
    """All that a Serve config's `args` can set."""

    engine: EngineSettings
    service: ServiceSettings
    fleet: FleetSettings

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        groups: tuple[type[Declared], ...] = (EngineSettings, ServiceSettings, FleetSettings)
        owners = {declared.name: group for group in groups for declared in group.declarations()}
        by_group: dict[type[Declared], dict[str, Any]] = {group: {} for group in groups}
        problems = []
        for key, value in values.items():
            name = str(key).replace("-", "_")
            if name not in owners:
                problems.append(f"Unknown setting {key!r}. {_MISPLACED.get(name) or _advice(name, owners)}".strip())
                continue
            by_group[owners[name]][name] = value
        if problems:
            raise StartupError(all_problems(problems))
        engine = EngineSettings.from_mapping(by_group[EngineSettings])
        service = ServiceSettings.from_mapping(by_group[ServiceSettings])
        fleet = FleetSettings.from_mapping(by_group[FleetSettings])
        settings = cls(engine.replace(enable_lora=True) if fleet.allowed_lora_sources else engine, service, fleet)
        if taken := [name for name in engine.lora_modules if name in settings.base_names]:
            raise StartupError(f"lora_modules has an adapter named {taken[0]!r}, which is the base model's name.")
        return settings

    @property
    def base_names(self) -> tuple[str, ...]:
        """What requests may call the model without an adapter."""
        return self.service.served_model_name or (self.engine.model,)


def _advice(name: str, known: Iterable[str]) -> str:
    """A Serve config takes only our own names, so one of vLLM's is explained."""
    if name not in PEER_FLAGS:
        return suggestion(name, known)
    rule = PEER_FLAGS[name][1]
    lead = {"ignored": "Leave it out. {}", "refused": "{}", "translated": "On the command line it means: {}."}
    return lead[rule.outcome].format(rule.sentence)


# Advice for keys that are flags of `vl-serve serve`, and not settings.
_MISPLACED = {
    "api_key": "Serve logs its config, so keys go in the environment variable VL_SERVE_API_KEY.",
    "admin_key": "Serve logs its config, so the key goes in the environment variable VL_SERVE_ADMIN_KEY.",
    "metrics_key": "Serve logs its config, so the key goes in the environment variable VL_SERVE_METRICS_KEY.",
    "host": "In a Serve config it belongs under http_options.",
    "port": "In a Serve config it belongs under http_options.",
    "data_parallel_size": "In a Serve config, set num_replicas on the engine deployment.",
    "shutdown_timeout_s": "In a Serve config, set graceful_shutdown_timeout_s on the ingress deployment.",
    **dict.fromkeys(("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"), "In a Serve config it goes under http_options."),
}
