"""A short, bounded load during which something is killed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.support.server import wait_until


def survives(client, kill, calls_after=60):
    """Every call must give its own answer, before the kill and after. Returns how many there were."""
    answered, finished = [], threading.Event()

    def caller(number):
        x = np.arange(1 << (8 + 4 * number), dtype=np.float32)
        for turn in range(5000):
            if finished.is_set():
                break
            assert np.array_equal(client.scale(x, 2, turn), x * 2 + turn)
            answered.append(number)

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(caller, number) for number in range(4)]

        def reached(count):
            return len(answered) >= count or any(each.done() and each.exception() for each in callers)

        try:
            wait_until(lambda: reached(40), 60)
            kill()
            target = len(answered) + calls_after
            wait_until(lambda: reached(target), 90)
        finally:
            finished.set()
        for each in callers:
            each.result()
    return len(answered)
