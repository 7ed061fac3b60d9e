"""What XLA prepares for the kernels: the mask's words, and the lists of tiles."""

import jax
import numpy as np
import pytest

import jdrop
from jdrop._attention.back_end import Dropout, Origin
from jdrop._attention.mosaic_gpu import bits, schedule
from jdrop._attention.mosaic_gpu.slab import KEYS, QUERIES, Slab
from jdrop._attention.spec import Visibility
from jdrop._stream.packing import packed_axis
from tests.support import KEY

both_ways = pytest.mark.parametrize("row_axis", [QUERIES, KEYS], ids=["by queries", "by keys"])


def unpacked(words):
    """`(B, H, rows, columns)`. Of each 8 columns, lane `i` of a quad owns `2i` and `2i + 1`."""
    places = [8 * lane + 2 * strip + e for strip in range(4) for lane in range(4) for e in range(2)]
    flags = (np.asarray(words).swapaxes(2, 3)[..., None] >> np.uint32(places)) & 1
    return flags.reshape(*flags.shape[:3], -1) == 1


@both_ways
@pytest.mark.parametrize(
    ("shape", "axis", "box"),
    [
        ((2, 2, 280, 320), -1, (1, 1, 140, 160)),
        ((2, 2, 280, 300), -1, (2, 1, 280, 150)),
        ((4, 2, 288, 40), -2, (2, 2, 144, 20)),
        ((3, 64, 7, 9), -3, (3, 16, 7, 9)),
        ((96, 2, 7, 9), -4, (48, 1, 7, 9)),
        ((96, 2, 7, 9), -4, (96, 2, 7, 9)),
    ],
)
def test_the_words_are_the_streams(shape, axis, box, row_axis):
    assert packed_axis(shape) == axis
    origin = Origin(*np.int32(shape) - np.int32(box))
    start = 128 if box[row_axis] > 128 else 0

    dropout = Dropout(jax.random.key_data(KEY), np.float32(0.3), np.float32(1), shape)

    def draw(origin, start):
        return bits.draw(dropout, origin, Slab(box, row_axis, 256, start))

    mask = np.asarray(jdrop.draw_mask(KEY, shape, 0.3).unpack())
    want = mask[tuple(slice(first, None) for first in origin)]
    want = (want if row_axis == QUERIES else want.swapaxes(2, 3))[:, :, start : start + 256]
    got = unpacked(jax.jit(draw)(origin, np.int32(start)))
    if bits.runs_along_rows(dropout, Slab(box, row_axis, 256)):
        got = got.swapaxes(2, 3)
    np.testing.assert_array_equal(got[:, :, : want.shape[2], : want.shape[3]], want)


def patterns(t, s):
    """Each pattern, and which keys it shows."""
    query, key = np.ogrid[:t, :s]

    def scalar(x):
        return np.int32(x).reshape(1, 1, 1, 1)

    holes = (key < 64) | (abs(query - key) < 150)
    ids = np.int32(query // 256), np.int32(key // 256)
    window = Visibility(offset=scalar(30), left=scalar(300), right=scalar(0))
    lengths = Visibility(query_lengths=scalar(300), key_lengths=scalar(256))
    return {
        "window": (window, (key <= query + 30) & (key >= query - 270)),
        "lengths": (lengths, (query < 300) & (key < 256)),
        "mask with holes": (Visibility(mask=holes), holes),
        "segments": (Visibility(query_segments=ids[0], key_segments=ids[1]), ids[0] == ids[1]),
    }


@both_ways
@pytest.mark.parametrize("name", patterns(1, 1))
def test_hidden_tiles_are_skipped_and_whole_ones_come_first(name, row_axis):
    visibility, seen = patterns(600, 620)[name]
    slab = Slab((1, 1, 600, 620), row_axis, 640)

    def lists(visibility):
        parts = jax.tree.map(slab.cut, visibility)
        return schedule.arrange(schedule.classify(parts, Origin(), slab, 64))

    tiles, ends = (np.asarray(x)[0, 0] for x in jax.jit(lists)(visibility))
    seen = seen if row_axis == QUERIES else seen.T
    for block, (whole, end) in enumerate(ends):
        parts = [seen[128 * block :, 64 * i :][:128, :64] for i in range(10)]
        # The last tile overhangs, so it is never whole.
        assert list(tiles[block, :whole]) == [i for i in range(9) if parts[i].all()]
        assert sorted(tiles[block, :end]) == [i for i in range(10) if parts[i].any()]
