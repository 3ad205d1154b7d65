"""SDK latency through Ray Serve's default proxy and through its HAProxy. Needs root and quantwire[ray]."""

from benchmarks.timing import save
from tests.support.ray_cluster import FAST_WAY, run_isolated

if __name__ == "__main__":
    save("ray", {"proxy": run_isolated()["seconds"], "haproxy": run_isolated(**FAST_WAY)["seconds"]})
