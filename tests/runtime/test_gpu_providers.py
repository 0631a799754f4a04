"""What `load` asks of ONNX Runtime's GPU providers, seen through their doubles."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import opgraft
from opgraft import ArgumentError, DependencyError, OpgraftWarning, graph
from tests.doubles import ort_tensorrt
from tests.helpers import colour_detector, models
from tests.helpers.processes import python

PLAIN = models.parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
X = np.array([0.5, 2], np.float32)
CUDA = "CUDAExecutionProvider"


@pytest.fixture
def cuda(machine):
    machine.install_cuda_provider()
    return machine.card


@pytest.fixture
def provider(machine, monkeypatch, workdir):
    ort_tensorrt.install(machine, monkeypatch, workdir)
    return machine.card


def run(model, x=X, **options):
    with opgraft.load(model, device="tensorrt", **options) as loaded:
        return loaded.run({"x": x})["y"].tolist()


def last_options(card, name=ort_tensorrt.PROVIDER):
    return card.sessions[-1][1][name]


def find(model, *scenes):
    found = model.run({"images": np.stack(scenes)})
    for boxes in found["boxes"]:
        np.testing.assert_array_equal(boxes[:2], colour_detector.confident_boxes())
    return found


@pytest.mark.parametrize(("dtype", "wanted"), [("float16", "1"), ("float32", None)])
def test_half_precision_asks_for_channels_last(cuda, dtype, wanted):
    opgraft.load(models.relu(dtype=dtype))
    assert last_options(cuda, CUDA).get("prefer_nhwc") == wanted


def test_the_callers_options_win_and_survive_a_pickle(cuda):
    given = {"prefer_nhwc": 0, "gpu_mem_limit": 1 << 30}
    stored = pickle.dumps(opgraft.load(models.relu(dtype="float16"), provider_options=given))
    cuda.sessions.clear()
    assert pickle.loads(stored).run({"x": X[None]})["y"].tolist() == [[0, 2]]
    assert last_options(cuda, CUDA).items() >= {
        ("prefer_nhwc", "0"),
        ("gpu_mem_limit", "1073741824"),
    }


def test_options_that_cannot_work_are_not_taken_in_silence(cuda):
    with pytest.raises(ArgumentError, match="sets 'user_compute_stream' itself"):
        opgraft.load(PLAIN, provider_options={"user_compute_stream": 5})
    with pytest.raises(ArgumentError, match="must be a dict"):
        opgraft.load(PLAIN, provider_options=[{"prefer_nhwc": 1}])
    with pytest.warns(OpgraftWarning, match="on the CPU, so `provider_options` are not used"):
        opgraft.load(PLAIN, device="cpu", provider_options={"prefer_nhwc": 1})
    opgraft.build(PLAIN, "m.engine")
    with pytest.raises(ArgumentError, match="an engine does not use ONNX Runtime"):
        opgraft.load("m.engine", provider_options={"prefer_nhwc": 1})


def test_a_card_without_our_kernels_gets_the_command(cuda, machine):
    machine.remove_cuda_kernels()
    with pytest.warns(
        OpgraftWarning, match="without its CUDA kernels.*OPGRAFT_CUDA=ON pip install"
    ):
        opgraft.load(models.relu())
    with warnings.catch_warnings(action="error", category=OpgraftWarning):
        opgraft.load(models.relu(), device="cpu")
        opgraft.load(PLAIN)


def test_a_detector_is_captured_with_its_sizes_as_constants(cuda):
    with opgraft.load(colour_detector.save(), cuda_graph=True) as model:
        for height, counts in [(40, (1, 0)), (40, (1, 1)), (50, (2, 1)), (50, (2, 2))]:
            find(model, colour_detector.scene(height=height))
            assert (cuda.counts["captures"], cuda.counts["replays"]) == counts
    inputs = [onnx.load_from_string(model).graph.input[0] for model, _ in cuda.sessions]
    shapes = [[size.dim_value for size in value.type.tensor_type.shape.dim] for value in inputs]
    assert shapes == [[1, 40, 60, 3], [1, 50, 60, 3]]


def test_a_model_without_our_nodes_may_come_first(provider):
    assert run(PLAIN) == [-0.5, -2]
    assert run(graph.thresholded_relu_model(rank=1)) == [0, 2]


def test_a_session_of_the_users_that_came_first_is_named(provider):
    pytest.importorskip("tensorrt_libs")
    providers = [(ort_tensorrt.PROVIDER, {})]
    ort.InferenceSession(PLAIN.SerializeToString(), ort.SessionOptions(), providers)
    with pytest.raises(opgraft.OpgraftError, match="load this model before you open a session"):
        run(graph.thresholded_relu_model(rank=1))


def test_only_our_nodes_need_the_plugin_library(provider, machine):
    machine.plugins = None
    assert run(PLAIN) == [-0.5, -2]
    with pytest.raises(DependencyError, match="plugin library.*OPGRAFT_TENSORRT=ON pip install"):
        opgraft.load(graph.thresholded_relu_model(), device="tensorrt")


def test_an_input_of_any_rank_takes_each(provider):
    with opgraft.load(graph.thresholded_relu_model(), device="tensorrt") as model:
        for shape in [(2,), (1, 2, 1), (), (3,)]:
            x = np.full(shape, 3, np.float32)
            np.testing.assert_array_equal(model.run({"x": x})["y"], x, strict=True)


def test_nvidias_parser_needs_the_rank(provider):
    trt = pytest.importorskip("tensorrt_rtx", exc_type=ImportError)
    model = onnx.ModelProto.FromString(PLAIN.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    run(model, np.ones((1, 2), np.float32))
    for name, serialized in (("a", model.SerializeToString()), ("b", provider.sessions[-1][0])):
        Path(name).write_bytes(serialized)
    script = f"""
        import {trt.__name__} as trt
        builder = trt.Builder(logger := trt.Logger())
        for name in "ab":
            parser = trt.OnnxParser(network := builder.create_network(0), logger)
            assert parser.parse_from_file(name)
            print("shape", tuple(network.get_input(0).shape))
    """
    lines = python(script).out.splitlines()
    assert [line for line in lines if line.startswith("shape")] == ["shape ()", "shape (-1, -1)"]


def test_binary_masks_on_the_tensorrt_provider(provider):
    path, scene = colour_detector.save(masks="binary"), colour_detector.scene()
    expected = find(opgraft.load(path, device="cpu"), scene)["masks"]
    masks = find(opgraft.load(path, device="tensorrt"), scene)["masks"]
    assert masks.dtype == bool and masks.any()
    np.testing.assert_array_equal(masks, expected)


def test_a_detector_gets_one_profile_for_all_photographs(provider):
    scene = colour_detector.scene()
    with opgraft.load(colour_detector.save(), device="tensorrt") as model:
        for scenes in ([scene], [colour_detector.scene(height=90)], [scene, scene]):
            find(model, *scenes)
    first, second = (asked[ort_tensorrt.PROVIDER] for _, asked in provider.sessions)
    assert first["trt_profile_min_shapes"] == "images:1x1x1x3"
    assert first["trt_profile_max_shapes"] == "images:1x4096x4096x3"
    assert second["trt_profile_opt_shapes"] == "images:2x640x640x3"


def test_the_engine_cache_is_not_shared_between_weights_or_options(provider):
    def cache(gain, **options):
        text = "(float[2] x) => (float[2] y) { y = Mul(x, gain) }"
        run(models.parse(text, gain=np.float32(gain)), provider_options=options)
        assert last_options(provider)["trt_engine_cache_enable"] == "True"
        return Path(last_options(provider)["trt_engine_cache_path"])

    assert cache(2) == cache(2) and cache(2).is_dir()
    assert len({cache(2), cache(3), cache(2, trt_fp16_enable=True)}) == 3


def test_a_cache_that_cannot_be_written_is_left_out(provider, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    assert run(PLAIN) == [-0.5, -2] and "trt_engine_cache_enable" not in last_options(provider)
