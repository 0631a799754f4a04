"""The C++ test programs, and the paths that only large inputs reach."""

import numpy as np
import pytest

from opgraft import _native
from tests.helpers import cases, native
from tests.helpers.backends import Native
from tests.helpers.processes import run
from tests.operators.thresholded_relu import reference as relu_reference


@pytest.mark.parametrize("headers", native.header_versions())
def test_plugins_refuse_bad_input_and_read_their_stored_format(headers):
    assert run(*native.program(f"plugin_test_{headers}")).out.startswith("TensorRT 1")


@pytest.mark.parametrize("headers", native.header_versions())
def test_fuzzed_plugin_fields(headers):
    run(*native.program(f"fuzz_fields_{headers}"), 10000)


@pytest.mark.parametrize("level", _native.cpu_levels())
def test_fuzzed_options_shapes_and_boxes(level):
    run(*native.program("fuzz_checks"), 10000, env={"OPGRAFT_CPU_LEVEL": level})


def test_tensors_past_2_to_the_31_elements():
    run(*native.program("far_end_test"))


def test_the_emulator_gives_what_warp_functions_should():
    run(*native.program("emulator_test"))


@pytest.mark.parametrize(
    ("mistake", "report"),
    [
        ("lane-returns", "waits for thread 9, which is at the kernel's end"),
        ("lane-goes-on", "thread 0 waits for thread 9"),
        ("masks-differ", "(mask ffff): thread 0 waits for thread 1"),
        ("mask-lacks-caller", "thread 16 is not in its own mask"),
        ("mask-lacks-source", "thread 15 reads a lane that its mask leaves out"),
        ("wrong-width", "has a wrong width"),
        ("barriers-differ", "thread 0 waits for thread 32"),
    ],
)
def test_the_emulator_stops_at_what_would_hang_a_card(mistake, report):
    result = run(*native.program("emulator_test"), mistake, check=False)
    assert result.code and report in result.err


# ThreadSanitizer needs a build of its own.
@pytest.mark.parametrize("sanitizer", ["asan", pytest.param("tsan", marks=pytest.mark.stress)])
def test_sixteen_callers_share_the_thread_pool(sanitizer):
    run(*native.program("pool_test", sanitizer))


@pytest.mark.parametrize("level", _native.cpu_levels())
def test_streaming_stores(level):
    backend = Native("cpu", level=level)
    for seed, size in enumerate([(28, 28), (5, 3), (1, 1)]):
        options = {"num_classes": 600_000 // (size[0] * size[1]), "mask_size": size}
        inputs = cases.make_inputs(seed, rois=2)
        inputs["matches"][0, 0] = 99
        cases.assert_matches_reference(backend.mask_target(inputs, **options), inputs, **options)
    for dtype in ("float16", "float32", "float64"):
        x = (
            np.random.default_rng(0)
            .normal(1, 1, 2**24 // np.dtype(dtype).itemsize + 5)
            .astype(dtype)
        )
        attributes = {"threshold": 1.0, "value": 3.0}
        (y,) = backend.server().ask(
            "ThresholdedReluEx", "cpu", attributes, [x], [(x.shape, dtype)], (1, 3)
        )
        cases.assert_same(y, relu_reference.thresholded_relu(x, 1.0, 3.0))


@pytest.mark.stress
@pytest.mark.parametrize("headers", native.header_versions()[:1])
def test_the_host_for_a_real_card_links_with_the_shipped_plugins(headers):
    """It runs only with a GPU. With no request, it starts and ends."""
    assert run(*native.program("card_server", "card"), input="").out == ""
