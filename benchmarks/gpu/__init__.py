"""The one command for a machine with a GPU: `python -m benchmarks.gpu`. See `docs/gpu.md`."""
