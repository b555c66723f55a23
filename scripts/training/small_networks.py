"""Train the small SandGlass and Ghost networks on Fashion-MNIST, then export them to int8 and test the files."""

import time

from experiment import add_fashion, file_top1, parser, print_table

import edgekit

if __name__ == "__main__":
    arguments = parser(__doc__, "small_networks")
    add_fashion(arguments)
    arguments.add_argument("--models", nargs="+", default=["sandglass_tiny", "ghost_tiny"], help="zoo names")
    arguments.add_argument("--epochs", type=float, default=6, help="for each model")
    options = arguments.parse_args()
    rows = []
    for name in options.models:
        out, wall, cpu = options.out / name, time.perf_counter(), time.process_time()
        trained = edgekit.train(
            name, options.data, out, val=options.data, epochs=options.epochs, augment="flip", holdout=0
        )
        cost = trained.history.steps, round(time.process_time() - cpu), round(time.perf_counter() - wall)
        print(name, trained.val_top1, cost, flush=True)
        edgekit.export(trained.checkpoint, calib=options.data, out=out)
        files = [file_top1(out / file, options.data, trained.checkpoint) for file in ("model.onnx", "model.tflite")]
        rows.append((name, f"{trained.parameters:,}", *cost, *(f"{top1:.2f}" for top1 in (trained.val_top1, *files))))
    print_table(["Model", "Parameters", "Steps", "CPU s", "Wall s", "Float %", "int8 ONNX %", "int8 TFLite %"], rows)
