"""FixedNms on every backend, and its reference against torchvision."""

import numpy as np
import pytest

import opgraft
from tests.helpers.backends import BACKENDS
from tests.helpers.nms_cases import (
    CASES,
    LARGE_CASES,
    assert_equal,
    case,
    image,
    reference,
    row,
    scene,
)

each_backend = pytest.mark.parametrize("backend", BACKENDS)
_LARGE = [pytest.param(name, marks=pytest.mark.stress) for name in LARGE_CASES]


@each_backend
@pytest.mark.parametrize("name", [*CASES, *_LARGE])
def test_a_backend_gives_the_reference(backend, name):
    inputs, options, expected = case(name)
    assert_equal(backend.call("FixedNms", inputs, options), expected)


@each_backend
def test_the_last_of_many_candidates_counts(backend):
    """It takes a second merge on CUDA, and several bands on the CPU."""
    inputs = scene(17_000, objects=3, groups=2)
    last = inputs[1].argmin()
    inputs[0][0, last] = [2000, 2000, 2001, 2001]
    options = {"iou_threshold": 0.1, "max_outputs": 20}
    indices, counts = outputs = backend.call("FixedNms", inputs, options)
    assert indices[0, counts[0] - 1] == last
    assert_equal(outputs, reference(inputs, options))


@pytest.mark.stress
@each_backend
def test_random_sizes_and_options(backend):
    rng = np.random.default_rng(0)
    for seed in range(25):
        count, most = (int(2 ** rng.integers(3, 12) + rng.integers(-1, 2)) for _ in range(2))
        groups, objects, levels = (int(10 ** rng.uniform(0, 3)) for _ in range(3))
        inputs = scene(count, batch=seed % 3 + 1, groups=groups, objects=objects, seed=seed)
        inputs[1] = np.floor(inputs[1] * levels)
        options = {"iou_threshold": float(rng.uniform(0, 1)), "max_outputs": most}
        assert_equal(backend.call("FixedNms", inputs, options), reference(inputs, options))


def test_the_reference_by_hand():
    def kept(inputs, iou_threshold=0.5):
        indices, counts = reference(inputs, {"iou_threshold": iou_threshold, "max_outputs": 6})
        assert (indices[0, counts[0] :] == -1).all()
        return indices[0, : counts[0]].tolist()

    assert kept(image(row(5, 2))) == [0, 2, 4]
    assert kept(image(row(3, 0), groups=[7, -7, 7])) == [0, 1]
    scores = [-0.0, np.nan, 0.0, -np.inf, np.inf, -0.0]
    assert kept(image(row(6, 20), scores)) == [4, 0, 2, 5]
    odd = [[0, 0, np.inf, 9], [5, 5, 5, 5], [5, 5, 5, 5], [9, 9, 0, 0], [9, 9, 0, 0], [0, 0, 9, 9]]
    assert kept(image(odd)) == [1, 2, 3, 4, 5]
    three_tenths = image([[0, 0, 10, 1], [0, 0, 3, 1]])
    assert (kept(three_tenths, 0.3), kept(three_tenths, 0.2999999)) == ([0, 1], [0])


@pytest.mark.parametrize(
    ("count", "groups", "most", "iou_threshold", "score_threshold"),
    [(4700, 5, 1000, 0.7, -np.inf), (9000, 90, 100, 0.5, 0.05), (300, 2, 400, 0.3, 0.5)],
)
def test_against_batched_nms(count, groups, most, iou_threshold, score_threshold):
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    inputs = scene(count, batch=2, groups=groups, objects=150)
    options = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
    indices, counts = outputs = opgraft.fixed_nms(*inputs, max_outputs=most, **options)
    assert_equal(outputs, reference(inputs, options | {"max_outputs": most}))
    for at, tensors in enumerate(zip(*map(torch.from_numpy, inputs), strict=True)):
        (above,) = torch.where(tensors[1] > score_threshold)
        kept = above[torchvision.ops.batched_nms(*(t[above] for t in tensors), iou_threshold)]
        assert indices[at, : counts[at]].tolist() == kept[:most].tolist()


def test_the_iou_steps_where_torchvisions_does():
    torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    (boxes, scores, _), _, (indices, counts) = case("steps")
    pairs = zip(*(torch.from_numpy(a[0]).split(2) for a in (boxes, scores)), strict=True)
    kept = [2 * n + i for n, pair in enumerate(pairs) for i in torchvision.ops.nms(*pair, 0.7)]
    assert 170 < counts[0] < 280  # the pairs fall both ways
    assert indices[0, : counts[0]].tolist() == kept


def test_results_do_not_depend_on_the_threads():
    inputs, options, expected = case("more kept than a tile holds")
    try:
        for threads in (1, 2, 7):
            opgraft.set_num_threads(threads)
            assert_equal(opgraft.fixed_nms(*inputs, **options), expected)
    finally:
        opgraft.set_num_threads(None)
