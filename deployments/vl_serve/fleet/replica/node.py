"""What a replica learns from Ray about its own start and its node's end."""

import asyncio
import logging
import time

from ray.exceptions import RayError

from vl_serve import ray_internals

logger = logging.getLogger("ray.serve")

_DRAIN_POLL_S = 1.0


def start_duration_s() -> float:
    """The time since Serve asked for this replica, which includes any wait for a node. 0 if Serve cannot say."""
    try:
        requested_at = ray_internals.replica_requested_at()
    except (RayError, LookupError) as error:  # the controller is restarting, which must not fail a start
        logger.warning("This replica's start time is unknown: %r", error)
        return 0.0
    return max(time.time() - requested_at, 0.0)


async def wait_for_node_drain() -> None:
    """Returns once Ray is draining this node, as it does when its pod is evicted or its spot instance gets notice."""
    while True:
        await asyncio.sleep(_DRAIN_POLL_S)
        try:
            if await asyncio.to_thread(ray_internals.is_node_draining):
                return
        except (RayError, TimeoutError) as error:  # the head is restarting, and the replica serves on meanwhile
            logger.debug("Ray did not say whether this node is draining: %r", error)
