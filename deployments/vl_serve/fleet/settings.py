"""The settings of admission, autoscaling, failover and the loading of adapters."""

from dataclasses import dataclass

from vl_engine.config.declaration import Declared, integer, non_negative, number, setting
from vl_serve.adapters.sources import allowed_sources


@dataclass(frozen=True, kw_only=True)
class FleetSettings(Declared):
    target_queue_delay_s: float = setting(
        2.0, number(), "The wait, before work on a request begins, that the autoscaler aims to stay under."
    )
    warm_headroom: float = setting(
        0.0,
        non_negative,
        "Spare replicas, as a share of those that traffic needs, for bursts that come faster than a replica starts.",
    )
    downscale_delay_starts: float = setting(
        2.0,
        non_negative,
        "Replicas that traffic needed are kept for this many start times, if that is longer than `downscale_delay_s`.",
    )
    max_queue_delay_s: float | None = setting(
        None, number(), "A request that would wait longer is refused with a 429. Default: it waits for its turn."
    )
    max_waiting_requests: int = setting(
        4096, integer(), "The most requests that one ingress holds while replicas are busy or starting."
    )
    max_waiting_tokens: int = setting(2**25, integer(), "The most tokens in the prompts of those requests.")
    max_held_media_bytes: int = setting(
        4 * 2**30, integer(), "The size of the uploads, downloads and files that one ingress keeps for open requests."
    )
    hang_timeout_s: float = setting(
        3.0,
        number(),
        "A replica gets no requests while its engine has been silent and idle for this long. A busy engine gets three "
        "times as long on a GPU and ten times on a CPU, or five times its step's estimate if that is more.",
    )
    max_failovers: int = setting(2, integer(0), "How often a request may move on from a replica that died under it.")
    replica_timeout_s: float = setting(
        600.0, number(), "How long a request waits while no replica is up, as in a start from zero, before its 503."
    )
    allowed_lora_sources: tuple[str, ...] = setting(
        (),
        allowed_sources,
        "Where `/v1/load_lora_adapter` may read: folders, `s3://BUCKET/FOLDER`, `hf://OWNER` or `hf://OWNER/NAME`. "
        "Setting it turns that route on, implies `enable_lora` and needs `VL_SERVE_ADMIN_KEY`.",
    )
