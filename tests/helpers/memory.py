"""Memory figures that do not depend on the tests that ran before."""

import tracemalloc


def _peak_bytes_once(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_bytes(work):
    """The lesser of two runs: now and then, Python moves megabytes of interned names."""
    return min(_peak_bytes_once(work), _peak_bytes_once(work))
