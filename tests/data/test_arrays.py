import gzip
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from edgekit import InputError
from edgekit.data import IndexedData, Preprocessing, open_data, spool

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = np.arange(10) % 4
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 6, 5), np.uint8)


def read_all(data, size=3):
    batches = list(data.batches(size))
    assert all(len(batch) == size for batch in batches[:-1])
    inputs = [np.concatenate(parts) for parts in zip(*(batch.inputs for batch in batches), strict=True)]
    return inputs, np.concatenate([batch.labels for batch in batches]) if data.labelled else None


def loader():
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), batch_size=4)


@pytest.mark.parametrize(
    "source",
    [
        lambda: (X.astype(np.float64), Y),
        lambda: (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
        lambda: {"labels": Y[:, None], "x": X},
        loader,
        lambda: iter(loader()),
        lambda: [({"x": X[:7]}, Y[:7]), ({"x": X[7:]}, Y[7:])],
    ],
)
def test_python_forms(source):
    data = open_data(source())
    assert data.sample_shapes == ((3,),)
    (x,), y = read_all(data)
    assert x.dtype == np.float32
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, Y)


def test_the_models_inputs_decide_what_is_a_label():
    inputs, labels = read_all(open_data((X, Y), inputs=2))
    assert (labels, inputs[1].dtype) == (None, np.int64)
    inputs, _ = read_all(open_data({"mask": Y, "unused": X + 1, "ids": X}, inputs=["ids", "mask"]))
    np.testing.assert_array_equal(inputs[0], X)
    with pytest.raises(InputError, match="lacks the input 'mask'"):
        open_data({"ids": X, "other": Y}, inputs=["ids", "mask"])


def test_array_files(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    np.testing.assert_array_equal(read_all(open_data(tmp_path / "x.npy"))[0][0], X)
    np.savez_compressed(tmp_path / "both.npz", x_train=X[:4], y_train=Y[:4], x_test=X[4:], y_test=Y[4:])
    (x,), y = read_all(open_data(tmp_path / "both.npz", split="test"))
    np.testing.assert_array_equal(x, X[4:])
    np.testing.assert_array_equal(y, Y[4:])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_finds_its_labels(tmp_path, suffix):
    for name, array in {"t10k-images-idx3-ubyte": PIXELS, "t10k-labels-idx1-ubyte": Y.astype(np.uint8)}.items():
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        (tmp_path / (name + suffix)).write_bytes(gzip.compress(content) if suffix else content)
    (x,), y = read_all(open_data(tmp_path))
    np.testing.assert_allclose(x[:, 0], PIXELS / 255, atol=1e-7)
    np.testing.assert_array_equal(y, Y)


def test_pixel_arrays_are_preprocessed():
    colour = np.stack([PIXELS, PIXELS // 2, PIXELS // 3], axis=1)
    fitting = Preprocessing(size=(6, 5), resize=8)
    for stored in (colour, colour.transpose(0, 2, 3, 1)):
        np.testing.assert_array_equal(read_all(open_data(stored, fitting))[0][0], fitting.normalize(colour))
    assert read_all(open_data(PIXELS, Preprocessing(size=(9, 9), resize=None)))[0][0].shape == (10, 3, 9, 9)


def test_damaged_files_are_named(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "cut.npy", X)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    for name in ("junk.npz", "junk.npy", "junk-idx3-ubyte", "junk-idx3-ubyte.gz", "junk.parquet"):
        (tmp_path / name).write_bytes(b"not what it claims")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=path.name):
            open_data(path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([]), "empty"),
        (X[:0], "empty"),
        (iter([X, np.where(X[2, 1] == X, np.nan, X)]), "batch 1: sample 2 holds NaN"),
        (np.full((2, 2), 1e300), "infinity"),
        ([X, X[:, :2, None]], r"batch 1 has samples of shape \(\(2, 1\),\)"),
        ((X, Y[:5]), "different numbers"),
        ((X, Y - 1), "label -1"),
        (["a.jpg"], "not str"),
    ],
)
def test_bad_data_is_one_clear_error(source, message):
    with pytest.raises(InputError, match=message), spool(open_data(source), 100):
        pass


def test_an_exhausted_generator_is_not_taken_for_empty_data():
    data = open_data(iter([X]))
    read_all(data)
    with pytest.raises(InputError, match="read already"):
        read_all(data)


def numbered(count, width=4):
    for start in range(0, count, 48):
        numbers = np.arange(start, min(start + 48, count))
        yield np.repeat(numbers[:, None], width, axis=1).astype(np.float32), numbers


def test_spool_is_a_uniform_repeatable_shuffled_sample():
    with spool(open_data(numbered(2000)), 400) as sample, spool(open_data(numbered(2000)), 400) as again:
        (x,), y = read_all(sample)
        np.testing.assert_array_equal(x[:, 0], y)
        np.testing.assert_array_equal(read_all(again)[1], y)
        np.testing.assert_array_equal(np.concatenate([read_all(sample[:50])[1], read_all(sample[50:])[1]]), y)
        assert sample.take([0]).names == [f"sample {y[0]}"]
    assert len(set(y)) == 400
    assert np.histogram(y, 4, (0, 2000))[0].min() > 75
    assert abs(np.corrcoef(y, np.arange(400))[0, 1]) < 0.15


def test_memory_does_not_grow_with_the_count():
    def peak(count):
        tracemalloc.start()
        with spool(open_data(numbered(count, width=10_000)), 1000) as sample:
            assert sum(map(len, sample.batches(16))) == min(count, 1000)
        _, bytes_used = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return bytes_used

    assert peak(2000) < 1.2 * peak(200)


def test_spool_decodes_only_the_chosen_images(tmp_path, monkeypatch):
    for index, image in enumerate(PIXELS):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    opened, real_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: opened.append(str(path)) or real_open(path, **options))
    with spool(open_data(tmp_path, Preprocessing.unit_range(1, 6, 5)), 3) as sample:
        assert sorted(sample.take(slice(None)).names) == sorted(opened)
    assert len(opened) == 3


def test_views_hash_each_sample_once_and_keep_their_own_order():
    read = []

    class Counted:
        shape, dtype = X.shape, X.dtype

        def __getitem__(self, rows):
            read.extend(rows.tolist())
            return X[rows]

    data, expected = IndexedData("counted", [Counted()]), open_data(X).take(slice(None)).fingerprints()
    assert data[[7, 2]].fingerprints() == [expected[7], expected[2]]
    assert data.fingerprints() == expected and data[::-1].fingerprints() == expected[::-1]
    assert sorted(read) == [*range(10)]
