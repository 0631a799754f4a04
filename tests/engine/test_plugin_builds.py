"""The builder's path for full TensorRT, on the double."""

import json
import multiprocessing
import sys
from pathlib import Path

import pytest
from onnx import helper

import opgraft
from opgraft import OpgraftError, OpgraftWarning, graph
from tests.doubles import tensorrt
from tests.doubles.machine import plug_in, plugin_library
from tests.helpers import models

pytestmark = pytest.mark.usefixtures("machine")


def build(model=None, shapes=models.RELU_SHAPES, **options):
    return opgraft.build(model or models.relu(), "m.engine", shapes=shapes, **options)


@pytest.mark.parametrize("version", ["10.16.1.11", "11.1.0.106"])
@pytest.mark.parametrize(("dtype", "cast"), [("uint8", 1), ("bool", 1), ("float32", 0)])
def test_plugins_are_used_behind_a_cast(machine, version, dtype, cast):
    machine.restart(version)
    manifest = build(models.mask_target(mask_dtype=dtype), models.MASK_SHAPES)
    network, _ = machine.card.built
    assert [n.op_type for n in network._model.graph.node] == ["Cast"] * cast + ["MaskTarget"]
    assert [node.implementation for node in manifest.nodes] == ["plugin"]
    assert manifest.inputs[1].dtype == dtype
    assert (manifest.backend, manifest.versions.parser) == ("tensorrt", version)
    assert (manifest.versions.cuda, manifest.target.capability) == ("13.0", "8.6")
    assert manifest.versions.plugins.startswith(opgraft.__version__)


def test_nodes_with_one_name_or_none_are_each_counted():
    relu = "opgraft.ThresholdedReluEx"
    text = f"(float[2] x) => (float[2] y) {{ a = {relu}(x) b = {relu}(a) y = {relu}(b) }}"
    model = models.parse(text)
    for node, name in zip(model.graph.node, ("same", "same", ""), strict=True):
        node.name = name
    assert len({n.name for n in build(model, None).nodes if n.implementation == "plugin"}) == 3


def test_a_standard_form_in_a_plugins_place_is_an_error(monkeypatch):
    monkeypatch.setattr(tensorrt.IPluginRegistry, "load_library", lambda *_: object())
    with pytest.raises(OpgraftError, match="built from its standard form.*`allow_standard=True`"):
        build()
    assert not Path("m.engine").exists()
    with pytest.warns(OpgraftWarning, match="standard form"):
        assert build(allow_standard=True).nodes[0].implementation == "standard"


def test_plugins_that_were_not_compiled(machine):
    machine.plugins = None
    with pytest.raises(OpgraftError, match="is missing.*pip install.*`allow_standard=True`"):
        build(backend="tensorrt")
    with pytest.warns(OpgraftWarning, match="standard form"):
        assert build(backend="tensorrt", allow_standard=True).versions.plugins is None


def test_every_option_reaches_the_configuration(machine, cli):
    flags = "--workspace 2G --optimization-level 5 --no-tf32 --hardware-compatible"
    arguments = ["build", models.relu(), "-o", "m.engine", *models.RELU_FLAGS, *flags.split()]
    assert ": plugin" in cli(*arguments, "--version-compatible").out
    _, config = machine.card.built
    assert (config._workspace, config.builder_optimization_level) == (2 << 30, 5)
    assert config._flags == {tensorrt.BuilderFlag.VERSION_COMPATIBLE}
    assert config.hardware_compatibility_level.name == "AMPERE_PLUS"
    assert config.plugins_to_serialize == [plugin_library("opgraft")]


def test_other_peoples_plugins():
    model = models.parse("(float[2] x) => (float[2] y) { y = acme.Twirl(x) }")
    with pytest.raises(OpgraftError, match="'twirl0' .Twirl. of domain 'acme'.*with `plugins`"):
        build(model, None)
    with pytest.raises(OpgraftError, match="plugin library libTwirl.so does not exist"):
        build(model, None, plugins=["libTwirl.so"])
    Path("libTwirl.so").write_text("text")
    with pytest.raises(OpgraftError, match="is not a shared library"):
        build(model, None, plugins=["libTwirl.so"])
    for _ in range(2):
        manifest = build(model, None, plugins=[plugin_library("Twirl")])
    assert manifest.plugin_libraries == ["libTwirl.so"]
    Path("libTwirl.so").write_bytes(Path(plugin_library("Twirl")).read_bytes())
    with pytest.raises(OpgraftError, match="load only one copy"):
        build(model, None, plugins=["libTwirl.so"])


def test_the_timing_cache_keeps_what_another_build_wrote_meanwhile():
    cache = Path("timings")
    build(timing_cache=cache, progress=lambda *_: cache.write_text('["other"]'))
    assert cache.read_text() == '["ThresholdedReluEx_y", "other"]'


def test_processes_share_a_timing_cache():
    def work(index):
        model = graph.thresholded_relu_model(rank=2)
        model.graph.node[0].name = f"layer {index}"
        opgraft.build(model, f"{index}.engine", shapes=models.RELU_SHAPES, timing_cache="timings")

    build()
    workers = [multiprocessing.get_context("fork").Process(target=work, args=[i]) for i in range(8)]
    for action in ("start", "join"):
        for worker in workers:
            getattr(worker, action)()
    assert json.loads(Path("timings").read_text()) == [f"layer {index}" for index in range(8)]


def test_a_file_that_is_no_timing_cache_is_not_overwritten():
    Path("notes").write_text("keep me")
    with pytest.raises(OpgraftError, match="not a timing cache"):
        build(timing_cache="notes")
    assert Path("notes").read_text() == "keep me"


def test_a_failed_build_names_the_remedy():
    with pytest.raises(OpgraftError, match="could not build.*raise `workspace`"):
        build(workspace=1)


def test_an_old_tensorrt_is_refused(machine):
    machine.restart("10.8.0.43")
    with pytest.raises(OpgraftError, match="10.8.0.43 is too old"):
        build(backend="tensorrt")


def test_the_choice_of_builder(monkeypatch):
    plug_in(monkeypatch, None)
    with pytest.raises(OpgraftError, match='needs a GPU to build.*`backend="rtx"`'):
        build(backend="tensorrt")
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(OpgraftError, match="no engine builder is installed.*rtx"):
        build()
    with pytest.raises(ValueError, match="did you mean 'rtx'"):
        build(backend="rtxx")


def with_functions(**attributes):
    """acme.Outer calls acme.Twirl, and so does the graph. Both have local functions."""
    model = models.parse("(float[2] x) => (float[2] y) { a = acme.Twirl(x) y = acme.Outer(a) }")
    model.graph.node[0].attribute.extend(
        map(helper.make_attribute, attributes, attributes.values())
    )
    for name, op_type, domain in (("Twirl", "Neg", ""), ("Outer", "Twirl", "acme")):
        body = [helper.make_node(op_type, ["i"], ["o"], domain=domain)]
        function = helper.make_function("acme", name, ["i"], ["o"], body, model.opset_import)
        function.attribute_proto.append(helper.make_attribute("turns", 3))
        model.functions.append(function)
    return model


def test_a_plugin_beats_a_local_function(machine):
    build(with_functions(), None, plugins=[plugin_library("Twirl")])
    network, _ = machine.card.built
    assert [layer.type.name for layer in network._layers] == ["PLUGIN_V3"] * 2
    assert not network._model.functions
    for node in network._model.graph.node:
        assert {attribute.name for attribute in node.attribute} == {"turns", "plugin_namespace"}


def test_with_no_plugin_the_local_function_is_built(machine):
    build(with_functions(), None)
    assert [node.op_type for node in machine.card.built[0]._model.graph.node] == ["Neg"] * 2
    with pytest.warns(OpgraftWarning, match="no plugin library has acme::Twirl"):
        build(with_functions(plugin_namespace="acme"), None, plugins=[plugin_library("Other")])


@pytest.mark.parametrize("flag", ["-o", "--timing-cache"])
def test_a_plugin_library_is_not_written_over(cli, flag):
    Path("libTwirl.so").write_bytes(Path(plugin_library("Twirl")).read_bytes())
    command = "build", models.relu(), "-o", "m.engine", *models.RELU_FLAGS, "--plugin=libTwirl.so"
    cli(*command, flag, "libTwirl.so").fails("would be lost")
