"""Unpack one conda package, without its dependencies: fetch_headers.py SPEC PREFIX [CHANNEL]."""

import asyncio
import importlib.util
import os
import subprocess
import sys
from pathlib import Path


async def fetch(spec: str, prefix: Path, channel: str) -> None:
    import rattler

    # Headers are the same on every architecture, so any platform's package will do.
    found = await rattler.Gateway().query(
        [channel], ["linux-64", "noarch"], [spec], recursive=False
    )
    records = [record for listed in found for record in listed]
    if not records:
        raise LookupError(f"{channel} has no such package")
    newest = max(records, key=lambda record: (record.version, record.build_number))
    await rattler.install([newest], prefix, show_progress=False, execute_link_scripts=False)


def main(spec: str, prefix: Path, channel: str = "conda-forge") -> None:
    # pip's builds have py-rattler already. A plain CMake build gets a private copy.
    if importlib.util.find_spec("rattler") is None:
        private = str(prefix.with_name("rattler"))
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", private]
        subprocess.run([*pip, "py-rattler"], check=True)
        sys.path.insert(0, private)
    asyncio.run(fetch(spec, prefix, channel))


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
    except Exception as error:
        print(f"could not fetch {sys.argv[1]}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    # rattler's threads can still be calling into Python, and crash if it shuts down under them.
    os._exit(0)
