"""LeNet-5-BN on Fashion-MNIST with ordinary, adder and binary layers, trained for the same steps."""

import argparse
from functools import partial

from experiment import add_fashion, add_repeats, parser, print_table, run_all, spread

import edgekit

METHODS = ("float", "adder", "binary", "binary-stochastic")


def top1(options: argparse.Namespace, method: str, seed: int) -> float:
    schedule = {"epochs": options.epochs, "batch_size": 128, "augment": "none", "holdout": 0, "seed": seed}
    layers = {"method": method, "all_layers": options.all_layers}
    out = options.out / f"{method}-{seed}"
    return edgekit.train("lenet", options.data, out, val=options.data, **layers, **schedule).val_top1


if __name__ == "__main__":
    arguments = parser(__doc__, "adder_binary")
    add_fashion(arguments)
    add_repeats(arguments)
    arguments.add_argument("--epochs", type=float, default=8, help="for every run")
    arguments.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="to compare")
    arguments.add_argument("--all-layers", action="store_true", help="convert the first and last layers too")
    options = arguments.parse_args()
    seeds = range(options.seeds)
    found = run_all(
        partial(top1, options), [(method, seed) for method in options.methods for seed in seeds], options.jobs
    )
    print_table(["Method", "Test top-1 %"], [(m, spread([found[m, seed] for seed in seeds])) for m in options.methods])
