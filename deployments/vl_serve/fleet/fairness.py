"""How tenants and priorities share a full fleet: whose work a request waits for, and who is refused at a limit."""

from collections import defaultdict

from vl_engine.protocol.request import SchedulingClass
from vl_serve.fleet.replica.cost import WorkByClass

# Each other tenant gets a turn as long as the request's own. The cap keeps a large request from being refused for it.
_LONGEST_TURN_S = 1.0
_RESERVE = 1 / 8


def share_ahead(own: SchedulingClass, work: WorkByClass, service_s: float = 0.0) -> float:
    """The share of the waiting `work` that is done before a new request of class `own`."""
    ahead = own_s = 0.0
    rivals: dict[str, float] = defaultdict(float)  # the equally urgent work of each other tenant
    for other, seconds in work.items():
        if other.tenant == own.tenant:
            own_s += seconds * (other.priority <= own.priority)
        elif other.level < own.level:
            ahead += seconds
        elif other.level == own.level:
            rivals[other.tenant] += seconds
    turn_s = own_s + min(service_s, _LONGEST_TURN_S)
    ahead += own_s + sum(min(seconds, turn_s) for seconds in rivals.values())
    return ahead / total if (total := sum(work.values())) else 1.0


def has_room(tenant: str, own: int, total: int, limit: int) -> bool:
    """Whether a tenant may hold `own` of a `total`, both with its new request counted.

    On a server with API keys, the last eighth of the limit is kept for tenants that hold less than an eighth.
    """
    return total <= limit and (not tenant or total <= limit * (1 - _RESERVE) or own <= max(limit * _RESERVE, 1))
