"""One row of `opgraft doctor`'s report, and the fixes that several rows share."""

from dataclasses import dataclass
from typing import Literal

from opgraft.deploy.installed import unmet_requirement

REBUILD = "reinstall opgraft with `pip install --force-reinstall --no-deps .`"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "absent", "problem"]  # absent parts are optional
    version: str | None = None
    detail: str = ""
    fix: str = ""


def outdated(name: str, package: str, version: str | None) -> Check | None:
    """Return the row for a package that is older than opgraft needs."""
    if version is None or not (wanted := unmet_requirement(package, version)):
        return None
    fix = f'upgrade it with `pip install --upgrade "{wanted}"`'
    return Check(name, "problem", version, f"too old: opgraft needs {wanted}", fix)
