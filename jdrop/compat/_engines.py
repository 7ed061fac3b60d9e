"""The C++ random engines behind Paddle's seeded CPU masks, in NumPy on the host."""

import numpy as np

_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


def _minstd(seed: int, count: int) -> np.ndarray:
    """`std::minstd_rand`. Each state is a power of the multiplier, so the run can double."""
    multiplier, modulus = 48271, 2**31 - 1
    states = np.array([(seed % modulus or 1) * multiplier % modulus], np.uint64)
    while states.size < count:
        leap = pow(multiplier, states.size, modulus)
        states = np.concatenate([states, states[: count - states.size] * leap % modulus])
    return (states[:count] - 1).astype(np.float32) / np.float32(2**31)


def _mt19937_64(seed: int, count: int) -> np.ndarray:
    """`std::mt19937_64`. No word depends on the 155 before it, so 156 are made at once."""
    size, stride, low = 312, 156, np.uint64(2**31 - 1)
    words = np.empty(size + count + stride, np.uint64)
    for index in range(size):
        words[index] = seed
        seed = (6364136223846793005 * (seed ^ (seed >> 62)) + index + 1) % 2**64
    for start in range(0, count, stride):
        middle, end = start + stride, start + size
        joined = (words[start:middle] & ~low) | (words[start + 1 : middle + 1] & low)
        twisted = (joined >> 1) ^ ((joined & 1) * 0xB5026F5AA96619E9)
        words[end : end + stride] = words[middle:end] ^ twisted
    words = words[size : size + count]
    words ^= (words >> 29) & 0x5555555555555555
    words ^= (words << 17) & 0x71D67FFFEDA60000
    words ^= (words << 37) & 0xFFF7EEE000000000
    words ^= words >> 43
    return words.astype(np.float32) / np.float32(2**64)


ENGINES = {"mt19937_64": _mt19937_64, "minstd": _minstd}


def uniforms(engine: str, seed: int, count: int) -> np.ndarray:
    """What `std::uniform_real_distribution<float>` draws from a newly seeded engine."""
    # C++ converts a negative seed to unsigned, and never returns a value that rounded to 1.
    return np.minimum(ENGINES[engine](seed % 2**64, count), _BELOW_ONE)
