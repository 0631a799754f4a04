"""What the compilers made."""

import re
import shutil
from pathlib import Path

import pytest

import opgraft
from opgraft import _native
from tests.helpers.processes import ROOT, run

LIBRARIES = sorted(Path(opgraft.ort_library()).parent.glob("*.so"))
ENTRY_POINTS = {"ort": {"RegisterCustomOps"}, "autoload": set()}
WIDE_STORE = r"st\.global\S*\.(v4\.[bfu]32|v2\.[bu]64)"
# Every kernel of these operators is bound by its writes. The others need one such kernel.
ONLY_WIDE_STORES = {"mask_target", "thresholded_relu"}
needs_nvcc = pytest.mark.skipif(
    not (_native.CUDA_VERSION and shutil.which("nvcc")), reason="needs nvcc"
)


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda path: path.name)
def test_a_library_exports_only_its_entry_points(library):
    symbols = {
        line.split()[-1] for line in run("nm", "-D", "--defined-only", library).out.splitlines()
    }
    assert symbols == ENTRY_POINTS.get(
        library.stem.split("_")[-1], {"getCreators", "setLoggerFinder"}
    )


@pytest.mark.parametrize(
    "library", [*LIBRARIES, Path(_native.__file__)], ids=lambda path: path.name
)
def test_a_library_needs_no_runtime_or_driver(library):
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library).out)
    assert needed and not [name for name in needed if re.search("cuda|nvinfer|onnx|torch", name)]


def operator_of(source):
    return source.relative_to(ROOT / "plugins/operators").parts[0]


@needs_nvcc
@pytest.mark.parametrize("source", sorted((ROOT / "plugins").rglob("*.cu")), ids=operator_of)
@pytest.mark.stress
def test_cuda_kernels_never_spill_and_store_128_bits(source, tmp_path):
    targets = _native.CUDA_ARCHITECTURES.split(",")
    codes = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in targets]
    compile_ = [
        "nvcc",
        "-std=c++17",
        "-O3",
        "-DOPGRAFT_WITH_CUDA",
        f"-I{ROOT / 'plugins'}",
        "-c",
        source,
    ]
    report = run(*compile_, *codes, "-Xptxas", "-v", "--keep", cwd=tmp_path).err
    assert set(re.findall(r"for 'sm_(\d+)'", report)) == set(targets)
    frames = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report
    )
    assert set(frames) == {("0", "0", "0")}

    listings = list(tmp_path.glob("*.ptx"))
    assert len(listings) == len(targets)
    for listing in listings:
        kernels = listing.read_text().split(".entry ")[1:]
        assert len(frames) >= len(kernels) * len(targets)
        enough = all if operator_of(source) in ONLY_WIDE_STORES else any
        assert kernels and enough(re.search(WIDE_STORE, kernel) for kernel in kernels)
        for kernel in kernels:
            assert ".local" not in kernel
            if operator_of(source) == "fixed_nms":  # the IoU must round as on the CPU
                assert not re.search(r"fma\.|mul\.f32|div\.(approx|full)", kernel)
            # Aligned rows are read four pixels at a time, whatever their type.
            if packed := re.match(r"\S*CropByRowsI(h|f|NS_7Float16E)Lb1E", kernel):
                width = {"h": r"[bu]32", "f": r"(v4\.[bfu]32|v2\.[bu]64)"}.get(
                    packed[1], r"(v2\.[bu]32|[bu]64)"
                )
                assert len(re.findall(rf"ld\.global\.nc\.{width}", kernel)) >= 8
            if re.match(r"\S*thresholded_relu_kernel\S*?Lb1ELb[01]E", kernel):  # aligned inputs
                assert re.search(r"ld\.global\S*\.(v4\.[bfu]32|v2\.[bfu]64)", kernel)
