"""An export leaves the module and the process as they were, and reports state."""

import copy
import logging
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import opgraft

X = torch.linspace(-2, 2, 12).reshape(3, 4)


class Holder(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.calls, self.seen, self.last, self.table = 0, [], torch.zeros(4), None
        self.helper = types.SimpleNamespace(count=0)

    def forward(self, x):
        self.step(self, x)
        return self.layer(x) + self.total + self.helper.count

    def contents(self):
        plain = self.calls, len(self.seen), self.table is None, self.helper.count, self.training
        return copy.deepcopy((self.state_dict(), self.last, plain))


def accumulate(self, x):
    self.total.add_(x.sum(0))


def keep_the_largest(self, x):
    self.total = torch.maximum(self.total, x.amax(0))


def count(self, x):
    self.calls += 1


def count_inside(self, x):
    self.helper.count += 1


def collect(self, x):
    self.seen.append(x)


def constrain(self, x):
    self.layer.weight.data = self.layer.weight.data.clamp(-0.01, 0.01)


def fill_a_cache(self, x):
    if self.table is None:
        self.table = torch.arange(4.0)


def record(self, x):
    self.last = x.mean(0)


@pytest.mark.parametrize(
    ("step", "names"),
    [
        (accumulate, ["total"]),
        (keep_the_largest, ["total"]),
        (count, ["calls"]),
        (count_inside, ["helper.count"]),
        (collect, ["seen"]),
        (constrain, ["layer.weight"]),
        (fill_a_cache, []),
        (record, []),
    ],
)
def test_state_is_told_from_a_cache_and_both_are_put_back(step, names):
    module = Holder(step)
    before = module.contents()
    with warnings.catch_warnings(action="ignore"):
        notes = opgraft.export(module, X, "m.onnx", verify=False).warnings
    assert [note.partition("(")[2].partition(")")[0] for note in notes] == names
    torch.testing.assert_close(module.contents(), before, rtol=0, atol=0)


@pytest.mark.parametrize("step", [accumulate, constrain])
def test_the_file_repeats_the_first_call(step):
    module = Holder(step)
    before = module.contents()
    with pytest.warns(opgraft.OpgraftWarning, match="forward changes the module's state"):
        opgraft.export(module, X, "m.onnx", dynamic_shapes=[{0: "n"}])
    torch.testing.assert_close(module.contents(), before, rtol=0, atol=0)
    with opgraft.load("m.onnx") as model, torch.no_grad():
        got = model.run({"x": X.numpy()})["output"]
        torch.testing.assert_close(torch.from_numpy(got), module(X))


def test_the_file_keeps_weights_that_eval_merged_and_the_export_restored():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 0 if mode else 1
            return super().train(mode)

    module = Merging(4, 4)
    expected = copy.deepcopy(module).eval()(X).detach()
    opgraft.export(module, X, "m.onnx", verify=False)
    actual = opgraft.load("m.onnx").run({"input": X.numpy()})["output"]
    torch.testing.assert_close(torch.from_numpy(actual), expected)


def test_a_failed_export_puts_the_module_back_too():
    module = Holder(lambda self, x: (accumulate(self, x), x @ x))
    before = module.contents()
    with pytest.raises(opgraft.ArgumentError, match="fails on the example"):
        opgraft.export(module, X, "m.onnx")
    torch.testing.assert_close(module.contents(), before, rtol=0, atol=0)


def test_exports_in_threads_leave_the_process_alone(capsys):
    def speak(self, x):
        if torch.compiler.is_exporting():
            other = threading.Thread(target=lambda: print("meanwhile", file=sys.stderr))
            other.start()
            other.join()

    def settings():
        levels = logging.root.manager.disable, logging.getLogger("torch").level
        random = torch.get_rng_state().tolist()
        return sys.stderr, levels, random, torch.backends.mha.get_fastpath_enabled()

    module = Holder(speak)
    before, filters = settings(), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: opgraft.export(module, X, name), ["a.onnx", "b.onnx"]))
    assert settings() == before and warnings.filters == filters and module.training
    assert capsys.readouterr().err == "meanwhile\n" * 2
