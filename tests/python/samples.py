"""Seeded models for the tests, and ways to compare them."""

import ml_dtypes
import numpy as np

FLOATS = [
    np.float64,
    np.float32,
    np.float16,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2fnuz,
]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
DTYPES = [*FLOATS, *INTEGERS, np.bool_, np.complex64, np.complex128, ml_dtypes.float8_e8m0fnu]


def normal(seed, *shape, dtype=np.float32, scale=1.0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def update(seed, rows, columns):
    """Like a real update: its scale varies by row and by column."""
    scales = np.exp(normal(seed + 1, rows, 1, scale=0.7) + normal(seed + 2, columns, scale=0.5))
    return normal(seed, rows, columns) * scales


def low_rank(seed, rows, columns, rank):
    """Components that fall in strength, over noise 20 dB below the first."""
    strengths = np.float32(0.8) ** np.arange(rank, dtype=np.float32)
    product = (normal(seed, rows, rank) * strengths) @ normal(seed + 1, rank, columns)
    return product + normal(seed + 2, rows, columns, scale=0.1)


def model_pair(seed=0, dtype=np.float32):
    """A model with a BatchNorm, after and before some training."""
    old = {
        "fc.weight": normal(1, 200, 300, scale=0.1),
        "fc.bias": normal(2, 200, scale=0.1),
        "conv.weight": normal(3, 32, 16, 3, 3, scale=0.1),
        "bn.running_mean": normal(4, 32),
        "bn.running_var": np.exp(normal(5, 32, scale=3)),
    }
    new = {name: x + normal(10 * seed + 6, *x.shape, scale=0.01) for name, x in old.items()}
    new["fc.weight"] = old["fc.weight"] + update(10 * seed + 7, 200, 300) * 0.01
    new["bn.running_var"] = old["bn.running_var"] * np.exp(normal(seed, 32, scale=0.3))
    new, old = ({name: x.astype(dtype) for name, x in model.items()} for model in (new, old))
    old["bn.num_batches_tracked"] = np.array(100)
    new["bn.num_batches_tracked"] = np.array(125 + seed)
    return new, old


def nbytes(model):
    return sum(array.nbytes for array in model.values())


def snr(wanted, found, base=0.0):
    """In dB, of the difference from the base."""
    wanted, found, base = (np.asarray(x).astype(np.float64) for x in (wanted, found, base))
    unit = np.abs(wanted - base).max(initial=1e-300)
    error = np.sum(((wanted - found) / unit) ** 2)
    return np.inf if error == 0 else 10 * np.log10(np.sum(((wanted - base) / unit) ** 2) / error)


def assert_same_bits(found, wanted):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def words(array):
    """Views the bits as a vector of unsigned integers."""
    return array.reshape(-1).view(f"u{min(array.itemsize, 8)}")


def noise(seed, dtype, shape):
    """Random bits."""
    array = np.empty(shape, dtype)
    top = 2 if dtype is np.bool_ else 256
    array.reshape(-1).view(np.uint8)[:] = np.random.default_rng(seed).integers(0, top, array.nbytes)
    return array


def bfloat16_step(seed, *shape, rate=3e-7):
    """Weights after and before a step of their float32 master copy."""
    master = normal(seed, *shape, scale=0.02)
    stepped = master + normal(seed + 1, *shape, scale=rate)
    return stepped.astype(ml_dtypes.bfloat16), master.astype(ml_dtypes.bfloat16)


def copied(model):
    return {name: array.copy() for name, array in model.items()}
