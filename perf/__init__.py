"""Speed, measured beside the peers. Run `python -m perf --help`."""
