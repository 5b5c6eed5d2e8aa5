"""Tests the CUDA back end, then times the engine on random weights of Llama-3-8B's shape."""

import argparse
import os
import sys
import traceback


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"], help="leave the other part out")
    parser.add_argument("--runs", type=int, default=3, help="of each measurement (default: 3)")
    parser.add_argument("--no-peer", action="store_true", help="do not time transformers")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="a tiny model on the CPU, in Triton's interpreter; its times mean nothing",
    )
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    os.environ["TRITON_INTERPRET"] = str(int(options.tiny))  # Triton reads it when imported.
    sys.stdout.reconfigure(line_buffering=True)

    import torch
    import transformers

    if not (options.tiny or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no CUDA device; --tiny runs without one")

    import triton

    from benchmarks.gpu.checks import CHECKS
    from benchmarks.gpu.report import FULL, SMALL, benchmark

    device = torch.device("cpu") if options.tiny else torch.device("cuda", 0)
    name = "Triton's interpreter" if options.tiny else torch.cuda.get_device_name(device)
    print(name, *(f"{e.__name__} {e.__version__}" for e in (torch, transformers, triton)), sep=", ")
    failures = 0
    for check in CHECKS if options.only != "benchmark" else []:
        try:
            check(device)
        except Exception:
            traceback.print_exc()
            failures += 1
            print("FAILED", check.__name__)
        else:
            print("passed", check.__name__)
    if failures:
        print(f"{failures} of {len(CHECKS)} tests failed, so nothing is timed.")
        return 1
    if options.only != "tests":
        benchmark(SMALL if options.tiny else FULL, device, options.runs, not options.no_peer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
