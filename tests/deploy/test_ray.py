import pytest

from tests.support.ray_cluster import FAST_WAY, run_isolated

pytestmark = pytest.mark.deploy


@pytest.mark.parametrize("variables", [{}, FAST_WAY], ids=["proxy", "haproxy"])
def test_two_nodes_answer_and_survive_the_loss_of_a_replica(variables):
    report = run_isolated(**variables)
    assert "--api-key" in report["without_key_at_start"] and report["without_key_in_a_call"] == 401
    assert report["nodes"] == report["replicas_that_answered"] == 2
    assert report["calls_around_the_kill"] >= 100
