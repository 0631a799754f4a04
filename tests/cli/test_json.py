"""With --json, standard output is one document, and an error has a kind."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from opgraft.cli import main
from opgraft.cli.app import app
from opgraft.doctor import inspection
from opgraft.doctor import report as doctor
from tests.helpers import models
from tests.helpers.processes import python

COMMANDS = [command.callback.__name__ for command in app.registered_commands]
MISSING = {
    "demo": "-i absent.npz",
    "export": "absent.py:make -o m.onnx",
    "convert": "absent.onnx -o m.onnx --precision fp16",
    "build": "absent.onnx -o m.engine",
    "predict": "absent.onnx photo.jpg -o out",
    "evaluate": "absent.onnx --annotations val.json --images val",
    "run": "absent.onnx -i in.npz -o out.npz",
    "triton": "absent.onnx -o out",
}
# `inspect` stands for any command. Its work is replaced by the code in the first argument.
IN_A_PROCESS = """
    import atexit, ctypes, os, resource, signal, subprocess, sys
    from opgraft.cli import main
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A test run that was started in the background inherits a SIGINT that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    work = sys.argv.pop()
    sys.argv += ["inspect", "m.onnx", "--json"]

    def inspect(*_, **__):
        exec(work)
        return {"done": True}

    import opgraft.doctor
    opgraft.doctor.inspection = type(sys)("inspection")
    opgraft.doctor.inspection.inspect = inspect
    main()
"""
NOISE = """
print("python")
sys.__stdout__.write("original\\n")
os.write(1, b"descriptor\\n")
ctypes.CDLL(None).puts(b"compiled")
subprocess.run(["echo", "child"])
atexit.register(print, "late")
if not os.fork():
    sys.exit(0)
os.wait()
"""


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def error_of(result, code=1):
    assert result.code == code, result.err
    error = strictly(result.out)["error"]
    assert error["message"]
    return error


@pytest.mark.parametrize("command", COMMANDS)
def test_wrong_usage(cli, command):
    error = error_of(cli(command, "--json", "--nonsense"), code=2)
    assert error["kind"] == "usage" and "--nonsense" in error["message"]


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "doctor"])
def test_a_missing_file(cli, command):
    pytest.importorskip({"export": "torch", "triton": "tritonclient"}.get(command, "opgraft"))
    result = cli(command, *MISSING.get(command, "absent.onnx").split(), "--json")
    assert error_of(result)["kind"] == "missing_file" and "absent" in result.err


@pytest.mark.parametrize(
    ("raised", "kind", "code"),
    [
        (KeyError("x"), "unexpected", 1),
        (MemoryError(), "memory", 1),
        (PermissionError("no"), "file", 1),
        (KeyboardInterrupt(), "interrupted", 130),
        (EOFError(), "failed", 1),
        (SystemExit(2), "failed", 2),
    ],
)
def test_whatever_is_raised(cli, monkeypatch, raised, kind, code):
    def fail(*_, **__):
        print("noise")
        raise raised

    monkeypatch.setattr(inspection, "inspect", fail)
    assert error_of(cli("inspect", "m.onnx", "--json"), code)["kind"] == kind
    assert cli("inspect", "m.onnx").code == code


def test_an_unhealthy_installation(cli, monkeypatch):
    check = doctor.Check(name="driver", status="problem", detail="too old")
    monkeypatch.setattr(doctor, "diagnose", lambda _: doctor.Diagnosis(False, [check], {}))
    assert error_of(cli("doctor", "--json")) == {"kind": "dependency", "message": "driver: too old"}


def test_debug_keeps_the_document(workdir, capsys):
    with pytest.raises(Exception, match="does not exist"):
        main(["inspect", "absent.onnx", "--json", "--debug"])
    assert strictly(capsys.readouterr().out)["error"]["kind"] == "missing_file"


@pytest.mark.filterwarnings("ignore::opgraft.OpgraftWarning")
def test_a_failed_comparison_keeps_its_report_and_nan_is_text(cli):
    for name, operator in (("a", "Sqrt"), ("b", "Abs")):
        text = f"(float[2] x) => (float[2] y) {{ y = {operator}(x) }}"
        models.save(models.parse(text), f"{name}.onnx")
    np.save("x.npy", np.array([-1, 1], np.float32))
    result = cli("verify", "a.onnx", "--against", "b.onnx", "-i", "x.npy", "--json")
    assert error_of(result)["kind"] == "mismatch"
    assert strictly(result.out)["cases"][0]["outputs"][0]["actual"] == "nan"


def test_a_folder_gives_each_files_kind(cli):
    Path("in").mkdir()
    Path("in/a.npy").write_text("broken")
    np.save("in/b.npy", np.ones(3))
    np.save("in/c.npy", np.ones((1, 3)))
    result = cli("run", models.relu(), "-i", "in", "-o", "out", "--json")
    assert error_of(result)["kind"] == "file"
    assert [run["kind"] for run in strictly(result.out)["runs"]] == ["file", "argument", None]


def test_a_noisy_module_that_exports_wrongly(cli, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("noisy.py").write_text("""
import torch
class Wrong(torch.nn.Module):
    def forward(self, x): return x + (1 if torch.compiler.is_exporting() else 2)
def make():
    print("loading")
    return Wrong(), torch.ones(2)
""")
    assert error_of(cli("export", "noisy.py:make", "-o", "m.onnx", "--json"))["kind"] == "mismatch"


def test_everything_else_goes_to_standard_error(workdir):
    result = python(IN_A_PROCESS, NOISE)
    assert strictly(result.out) == {"done": True}
    assert {"python", "original", "descriptor", "compiled", "child", "late"} <= {
        *result.err.split()
    }


@pytest.mark.parametrize(
    ("work", "kind", "code"),
    [
        ("signal.raise_signal(signal.SIGINT)", "interrupted", 130),
        ("os.abort()", "crash", -signal.SIGABRT),
        ("os.killpg(0, signal.SIGTERM)", "crash", -signal.SIGTERM),
    ],
)
def test_a_signal(workdir, work, kind, code):
    result = python(IN_A_PROCESS, work, check=False, start_new_session=True)
    assert error_of(result, code)["kind"] == kind
