"""The same work on monarch_trio and on its peers. Run ``python -m benchmarks --help``."""
