"""The cipher, the mask stream of docs/stream.md, and its statistics."""

import hashlib
import itertools
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from numpy.testing import assert_array_equal

import jdrop
from jdrop._packed import from_words
from jdrop._stream.cipher import threefry4x32
from jdrop._stream.decision import decide, mask_words
from jdrop._stream.packing import packed_axis, split_bits, word_grid
from tests.support import DATA, KEY, make_mesh, reference

GOLDEN = json.loads((DATA / "stream_v1.json").read_text())

# From Random123's kat_vectors: rounds, then the counter and key, then the result.
ZEROS, ONES = "00000000 " * 8, "ffffffff " * 8
PI = "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 082efa98 ec4e6c89"
KNOWN_ANSWERS = [
    (13, ZEROS, "531c7e4f 39491ee5 2c855a92 3d6abf9a"),
    (13, ONES, "c4189358 1c9cc83a d5881c67 6a0a89e0"),
    (13, PI, "4aa71d8f 734738c2 431fc6a8 ae6debf1"),
    (20, ZEROS, "9c6ca96a e17eae66 fc10ecd4 5256a7d8"),
    (20, ONES, "2a881696 57012287 f6c7446e a16a6732"),
    (20, PI, "59cd1dbb b8879579 86b5d00c ac8b6d84"),
    (72, ZEROS, "93171da6 9220326d b392b7b1 ff58a002"),
]


@pytest.mark.parametrize(("rounds", "given", "answer"), KNOWN_ANSWERS)
def test_cipher_gives_the_published_answers(rounds, given, answer):
    given, answer = ([int(word, 16) for word in text.split()] for text in (given, answer))
    counter, key = given[:4], given[4:]
    assert reference.threefry(key, counter, rounds) == answer
    assert_array_equal(threefry4x32(np.uint32(key), np.uint32(counter), rounds), answer)


def assert_golden(words, case):
    assert words.dtype == np.uint32
    words = np.asarray(words, "<u4")
    assert [f"{word:08x}" for word in words.ravel()[:2]] == case["first_words"]
    assert np.unpackbits(words.reshape(-1).view(np.uint8)).sum() == case["kept"]
    assert hashlib.sha256(words.tobytes()).hexdigest() == case["sha256"]


@pytest.mark.parametrize("case", GOLDEN["layouts"], ids=lambda case: str(case["shape"]))
def test_golden_layouts(case):
    mask = jdrop.draw_mask(np.uint32(case["key_data"]), case["shape"], case["rate"])
    assert (mask.axis, list(mask.shape)) == (case["axis"], case["shape"])
    assert_golden(mask.words, case)
    assert_golden(reference.pack(np.asarray(mask.unpack())), case)
    packed = jdrop.PackedMask.pack(mask.unpack())
    assert jax.tree.structure(packed) == jax.tree.structure(mask)
    assert_golden(packed.words, case)


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
@pytest.mark.parametrize("case", GOLDEN["keys"], ids=lambda case: case["impl"])
def test_golden_keys(case, wide):
    legacy = np.uint32(case["key_data"])
    assert_golden(reference.pack(reference.mask(legacy, case["shape"], case["rate"])), case)
    with jax.enable_x64(wide):
        for key in (legacy, jax.random.wrap_key_data(legacy, impl=case["impl"])):
            assert_golden(jdrop.draw_mask(key, case["shape"], case["rate"]).words, case)


@pytest.mark.parametrize("wide", [False, True], ids=["x32", "x64"])
def test_golden_shards(wide):
    first, axes = GOLDEN["shards"][0], ("data", "model")

    @jax.jit
    @jax.shard_map(mesh=make_mesh(), in_specs=jax.P(), out_specs=jax.P(axes))
    def draw(key):
        return jdrop.draw_mask(key, first["shape"], first["rate"], axis_name=axes).words[None]

    with jax.enable_x64(wide):
        shards = np.asarray(draw(np.uint32(first["key_data"])))
    for words, case in zip(shards, GOLDEN["shards"], strict=True):
        assert_golden(words, case)


def test_packed_axis_is_as_specified():
    sizes = (0, 1, 3, 23, 24, 32, 33, 47, 48, 71, 72, 1024, 1025)
    for ndim in (1, 2, 3):
        for shape in itertools.product(sizes, repeat=ndim):
            assert packed_axis(shape) == reference.packed_axis(shape), shape


@pytest.mark.parametrize("rate", [0, 2**-39, 1e-7, 0.004, 0.1, 0.5, 0.77, 1 - 2**-24, 1])
def test_decisions_with_many_ties_match_the_reference(rate):
    # Real words seldom hold five ties, and almost never a tie-break at the threshold.
    rng = np.random.default_rng(0)
    random = rng.integers(2**32, size=(8, 48), dtype=np.uint32)
    ties = np.bitwise_and(*rng.integers(2**32, size=(2, 48), dtype=np.uint32))
    leading, trailing = divmod(int(float(np.float32(rate)) * 2**39), 2**32)
    for plane in range(7):
        random[plane] = random[plane] | ties if leading >> 6 - plane & 1 else random[plane] & ~ties
    random[7, :4] = [trailing, (trailing - 1) % 2**32, 0, 2**32 - 1]
    want = [
        sum(reference.decide(words, bit, rate) << bit for bit in range(32))
        for words in random.T.tolist()
    ]
    assert_array_equal(jax.jit(decide)(list(random), np.float32(rate)), want)


def draw_tile(rate, shape, starts, sizes):
    axis, starts = packed_axis(shape), list(starts)
    starts[axis] //= 32
    tile = list(zip(starts, word_grid(sizes, axis), strict=True))
    words = mask_words(jax.random.key_data(KEY), rate, shape, axis, tile)
    return from_words(words, sizes, axis).unpack()


def test_the_stream_traces_inside_a_pallas_kernel():
    shape, rows = (8, 96), 4

    def kernel(key, rate, keep):
        tile = [(pl.program_id(0) * rows, rows), (0, 3)]
        words = mask_words([key[0], key[1]], rate[0], shape, -1, tile)
        keep[...] = split_bits(words, -1).reshape(rows, -1)

    draw = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, bool),
        grid=2,
        out_specs=pl.BlockSpec((rows, 96), lambda block: (block, 0)),
        interpret=True,
    )
    arguments = np.uint32([0, 7]), np.float32([0.3])
    assert_array_equal(draw(*arguments), reference.mask([0, 7], shape, 0.3))
    # The interpreter would take these, and a kernel's compiler would not.
    assert not re.search("barrier|platform_index|cond", str(jax.make_jaxpr(draw)(*arguments)))


@pytest.mark.parametrize(
    ("shape", "starts", "sizes"),
    [
        ((3, 10, 200), (1, 4, 64), (2, 5, 70)),
        ((3, 10, 200), (2, 0, 192), (1, 10, 8)),
        ((1100, 3), (96, 1), (40, 2)),
    ],
)
def test_a_tile_is_a_slice_of_the_mask(shape, starts, sizes):
    tile = jax.jit(lambda starts: draw_tile(0.3, shape, starts, sizes))
    whole = jdrop.draw_mask(KEY, shape, 0.3).unpack()
    assert_array_equal(tile(starts), jax.lax.dynamic_slice(whole, starts, sizes))


@pytest.mark.parametrize(
    ("shape", "starts"),
    [((2**36,), (2**36 - 64,)), ((2**32, 64), (2**32 - 1, 0)), ((2**16, 2**16, 64), (65535, 9, 0))],
)
def test_the_far_end_of_a_huge_mask(shape, starts):
    sizes = [1] * (len(shape) - 1) + [64]
    tile = jax.jit(lambda: draw_tile(0.5, shape, starts, sizes))()
    indices = [(*starts[:-1], starts[-1] + i) for i in range(64)]
    assert_array_equal(tile.ravel(), [reference.is_kept([0, 7], shape, 0.5, i) for i in indices])


@pytest.mark.parametrize("shape", [(2**36 + 1,), (2**32 + 1, 32), (2**17, 2**16, 64)])
def test_a_shape_too_large_for_the_counter_is_refused(shape):
    with pytest.raises(ValueError, match=r"too large.*limit is 2\*\*32"):
        jax.eval_shape(lambda: jdrop.draw_mask(KEY, shape, 0.1))


@pytest.mark.parametrize("rate", [1e-4, 0.004, 0.1, 0.3, 0.99])
def test_rates_and_correlations(rate):
    keys = jax.vmap(jax.random.key)(jnp.arange(2))
    draw = jax.vmap(lambda key: jdrop.draw_mask(key, (4096, 1024), rate).unpack())
    z = (np.asarray(draw(keys), np.float32) - (1 - rate)) / math.sqrt(rate * (1 - rate))
    terms = [z]
    if rate > 0.01:  # Otherwise too few pairs are both dropped for a normal approximation.
        terms += [z[0] * z[1], z[:, 1:] * z[:, :-1]]
        terms += [z[..., lag:] * z[..., :-lag] for lag in (1, 2, 16, 32)]
    for term in terms:
        assert abs(term.sum(dtype=np.float64)) < 4 * math.sqrt(term.size)


def floor_sum(n, m, a, b):
    """The sum of (a * i + b) // m over i < n, by Euclid's algorithm."""
    total = a // m * (n * (n - 1) // 2) + b // m * n
    a, b = a % m, b % m
    n, b = divmod(a * n + b, m)
    return total + (floor_sum(n, a, m, b) if n else 0)


def both_below(limit, multiplier, m=2**32):
    """How many u < limit also have u * multiplier % m < limit."""
    return limit + floor_sum(limit, m, multiplier, 0) - floor_sum(limit, m, multiplier, m - limit)


def test_no_two_elements_correlate_by_more_than_1e_5():
    assert both_below(300, 77, 1024) == sum(u * 77 % 1024 < 300 for u in range(300))

    # Two elements depend on each other only if both tie, in one word. Their numbers are
    # then u and u * MULTIPLIER**gap, where the gap depends on the other ties.
    steps = 2**13
    limits = np.arange(steps + 1) * (2**32 // steps)
    joint = np.array(
        [
            [both_below(limit, reference.MULTIPLIER**gap) / 2**32 for limit in limits.tolist()]
            for gap in range(4)
        ]
    )
    alone = limits / 2**32

    def ties(count, among):
        return math.comb(among, count) * 127 ** (among - count) / 128**among

    worst = 0
    for low, high in itertools.combinations(range(32), 2):
        gaps = np.zeros(4)
        for before, between in itertools.product(range(low + 1), range(high - low)):
            gap = min(before + 1 + between, 3) - min(before, 3)
            gaps[gap] += ties(before, low) * ties(between, high - low - 1)
        both = gaps @ joint
        # Both terms rise with the threshold, so this covers those between the steps too.
        worst = max(worst, *both[1:] - alone[:-1] ** 2, *alone[1:] ** 2 - both[:-1])
    assert worst / 128**2 / (0.01 * 0.99) < 1e-5
