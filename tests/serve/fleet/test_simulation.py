import pytest

from benchmarks.fleet_simulation.__main__ import GRID, compare
from benchmarks.fleet_simulation.fleet import HOP_S, WARM_NODE_S, Policies, SimulatedFleet, warm_up_s
from benchmarks.fleet_simulation.replica import RATES
from benchmarks.fleet_simulation.traffic import Arrival, arrivals
from vl_serve.fleet.replica.cost import RequestProfile


@pytest.mark.parametrize("policies", [Policies(), Policies(False, target_ongoing_requests=4)])
def test_a_lone_request_takes_what_the_rates_say(policies):
    arrival = Arrival(warm_up_s(WARM_NODE_S) + 1, RequestProfile(1000, max_output=5), 5)
    result = SimulatedFleet(1, policies, seed=0).run([arrival])
    assert result.p99_s == pytest.approx(2 * HOP_S + RATES.step_s + 1000 * RATES.prefill_token_s)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_our_policies_answer_sooner_at_no_more_cost(seed):
    """As long as the documented run. In one of half that, the first burst meets the fleet's arbitrary first size."""
    rows, _ = compare(8, 1500, seed, grid=GRID[::5])
    ours, stock = rows["ours"], rows["stock, best at our cost"]
    assert ours.p99_s < stock.p99_s and ours.median_s < stock.median_s / 2 and ours.gpu_hours <= stock.gpu_hours


def test_a_run_repeats():
    first, second = (SimulatedFleet(4, Policies(), 0, (30.0, 90.0)).run(arrivals(4, 400, seed=0)) for _ in range(2))
    assert first == second
