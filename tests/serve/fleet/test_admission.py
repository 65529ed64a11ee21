import math

import pytest

from vl_serve.fleet.admission import QueueState, retry_after_s
from vl_serve.fleet.settings import FleetSettings

SETTINGS = FleetSettings(max_queue_delay_s=10, max_waiting_requests=100)


@pytest.mark.parametrize(
    ("queue", "replicas", "least_wait_s", "expected"),
    [
        pytest.param(QueueState(0, 0, 0), 1, 9.0, None, id="below the bound"),
        pytest.param(QueueState(0, 0, 0), 1, 12.0, 7, id="the replicas' backlog is past it"),
        pytest.param(QueueState(3, 16, 0), 1, 3.0, 14, id="three heavy requests are held"),
        pytest.param(QueueState(3, 16, 0), 4, 3.0, None, id="four replicas share them"),
        pytest.param(QueueState(99, 1, 0), 1, 3.0, None, id="many light ones are held"),
        pytest.param(QueueState(100, 1, 0), 1, 3.0, 2, id="too many are held"),
        pytest.param(QueueState(2, 1, 8), 1, 3.0, 6, id="other ingresses take the replicas' time"),
        pytest.param(QueueState(5, 2, 90), 0, math.inf, None, id="the first replica is starting"),
        pytest.param(QueueState(50, 500, 90), 0, math.inf, 60, id="it would start too far behind"),
    ],
)
def test_a_request_is_refused_by_the_work_ahead_of_it(queue, replicas, least_wait_s, expected):
    assert retry_after_s(queue, replicas, least_wait_s, SETTINGS) == expected
