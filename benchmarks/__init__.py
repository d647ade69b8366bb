"""tidetune versus stock Ray Tune, on the same data and hardware: `python -m benchmarks NAME`."""
