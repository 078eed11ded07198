"""Checks every engine on a GPU, then times them beside cuDNN and Flax. Prints Markdown tables."""

import argparse
import faulthandler
import os
import sys
import time
from importlib.metadata import version

import jax
import torch

from benchmarks.gpu import checks, modern, speed

LAST_SHAPE = 6.5 * 60  # Seconds after which no further shape is begun.
MODERN = 75  # Seconds in which the modern cells' shapes must begin.
GIVE_UP = 7.8 * 60  # A kernel that waits at a barrier for ever cannot be interrupted.


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse on the CPU, with its kernel")
    parser.add_argument("--no-kernel", action="store_true", help="check and time only the scans")
    options = parser.parse_args()
    deadline = time.monotonic() + LAST_SHAPE
    faulthandler.dump_traceback_later(GIVE_UP, exit=True)

    device = "cpu" if options.tiny else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. To rehearse without one, pass --tiny.")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs memory too.
    jax.config.update("jax_platforms", device)
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "torch"))
    print(f"{jax.devices()[0].device_kind}; {versions}, cuDNN {torch.backends.cudnn.version()}")

    ours = ["xla"] if options.no_kernel else ["xla", "kernel"]
    cases, loads = (checks.TINY, speed.TINY) if options.tiny else (checks.CASES, speed.LOADS)
    failures = checks.print_table(cases, ["autodiff", *ours])
    failures += modern.print_checks(modern.TINY_CASES if options.tiny else modern.CASES)
    soon = min(deadline, time.monotonic() + MODERN)
    failures += modern.print_speed(modern.TINY_LOADS if options.tiny else modern.LOADS, soon)
    failures += speed.print_table(loads, ours, device, deadline)
    print("", *(f"- FAILED: {failure}" for failure in failures), sep="\n")
    if failures:
        sys.exit(1)
    print("Every check passed.")


if __name__ == "__main__":
    main()
