"""Each form of distillation on Fashion-MNIST, beside the same student trained alone for the same steps.

All are LeNets: two teachers at width 2, an assistant at 1 and the student at 0.5. The teachers see all the labelled
images, and the others only the first `--samples`.
"""

import argparse
from functools import partial

from experiment import add_fashion, add_repeats, parser, print_table, run_all, spread

import edgekit
from edgekit.data import open_data

TEACHERS = ("teacher-0", "teacher-1")
FORMS = ("alone", "soft targets", "soft targets and a hint", "two teachers", "through an assistant")


def teach(options: argparse.Namespace, name: str) -> float:
    schedule = {"steps": 2 * options.steps, "augment": "flip", "holdout": 0, "seed": TEACHERS.index(name)}
    return edgekit.train("lenet", options.data, options.out / name, val=options.data, width=2, **schedule).val_top1


def learn(options: argparse.Namespace, form: str, samples: int, seed: int) -> float:
    pixels = open_data(options.data).take(slice(samples), raw=True)
    first, second = (options.out / name for name in TEACHERS)
    common = {
        "data": (*pixels.inputs, pixels.labels),
        "out": options.out / f"{form}-{samples}-{seed}",
        "val": options.data,
        "width": 0.5,
        "steps": options.steps,
        "batch_size": 64,
        "augment": "flip",
        "holdout": 0,
        "seed": seed,
    }
    if form == "alone":
        return edgekit.train("lenet", **common).val_top1
    extra = {
        "soft targets and a hint": {"hint": {"pool2": "pool2"}},
        "two teachers": {"teacher": [first, second]},
        "through an assistant": {"assistant": "lenet"},
    }
    return edgekit.distill("lenet", **{"teacher": first} | extra.get(form, {}), **common).val_top1


if __name__ == "__main__":
    arguments = parser(__doc__, "distillation")
    add_fashion(arguments)
    add_repeats(arguments)
    arguments.add_argument("--steps", type=int, default=400, help="for each student; teachers get twice as many")
    arguments.add_argument("--samples", type=int, nargs="+", default=[1000], help="the students' images")
    options = arguments.parse_args()
    teachers = run_all(partial(teach, options), [(name,) for name in TEACHERS], options.jobs)
    print_table(["Teacher", "Test top-1 %"], [(name, f"{top1:.2f}") for (name,), top1 in teachers.items()])
    seeds = range(options.seeds)
    cases = [(form, samples, seed) for form in reversed(FORMS) for samples in options.samples for seed in seeds]
    found = run_all(partial(learn, options), cases, options.jobs)
    rows = [
        (form, *(spread([found[form, samples, seed] for seed in seeds]) for samples in options.samples))
        for form in FORMS
    ]
    print_table(["Student", *(f"{samples:,} images" for samples in options.samples)], rows)
