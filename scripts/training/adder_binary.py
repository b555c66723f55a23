"""LeNet-5-BN on Fashion-MNIST with ordinary, adder and binary layers, trained for the same steps."""

import argparse
from functools import partial

from experiment import add_fashion, add_repeats, parser, print_table, run_all, spread

import edgekit

KINDS = [("float", False), *((m, every) for m in ("adder", "binary", "binary-stochastic") for every in (False, True))]


def top1(options: argparse.Namespace, method: str, all_layers: bool, seed: int) -> float:
    out = options.out / f"{method}-{'all' if all_layers else 'inner'}-{seed}"
    schedule = {"epochs": options.epochs, "batch_size": 256, "augment": "none", "seed": seed}
    return edgekit.train(
        "lenet", options.data, out, val=options.data, method=method, all_layers=all_layers, **schedule
    ).val_top1


if __name__ == "__main__":
    arguments = parser(__doc__, "adder_binary")
    add_fashion(arguments)
    add_repeats(arguments)
    arguments.add_argument("--epochs", type=float, default=20, help="for every run")
    options = arguments.parse_args()
    seeds = range(options.seeds)
    found = run_all(partial(top1, options), [(*kind, seed) for kind in KINDS for seed in seeds], options.jobs)
    rows = [
        (m, "all" if every or m == "float" else "inner three", spread([found[m, every, s] for s in seeds]))
        for m, every in KINDS
    ]
    print_table(["Method", "Layers", "Test top-1 %"], rows)
