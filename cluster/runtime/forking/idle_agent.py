"""Replaces the dashboard agent, which a raylet requires to be alive. Exits with the raylet."""

import os
import time

if __name__ == "__main__":
    raylet_pid = os.getppid()
    while os.getppid() == raylet_pid:
        time.sleep(1)
