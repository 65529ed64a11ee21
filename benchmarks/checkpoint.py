"""Writes the random checkpoint that the CPU benchmarks use."""

import argparse
from pathlib import Path

from testbed.standins import benchmark, benchmark_qwen3
from testbed.standins.qwen3_5 import benchmark_hybrid

BUILDERS = {"qwen2_5_vl": benchmark, "qwen3_vl": benchmark_qwen3, "qwen3_5": benchmark_hybrid}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--reference-files",
        type=Path,
        required=True,
        help="a folder whose checkpoints/tokenizer/ holds Qwen2.5-VL's vocab.json and merges.txt",
    )
    parser.add_argument("--family", choices=BUILDERS, default="qwen2_5_vl")
    args = parser.parse_args()
    print(BUILDERS[args.family](args.folder, args.reference_files))


if __name__ == "__main__":
    main()
