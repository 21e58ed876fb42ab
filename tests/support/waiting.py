import time

import pytest


def eventually(condition, what):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.05)
    pytest.fail(f"waited in vain for {what}")
