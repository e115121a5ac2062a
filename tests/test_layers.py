"""Imports point down the layers of docs/architecture.md."""

import re
from pathlib import Path

import jaxbellman

LAYERS = [
    ["errors"],
    ["storage"],
    ["_backend"],
    ["linalg"],
    ["graph"],
    ["models"],
    ["operators"],
    ["solvers"],
    ["analysis", "learning"],
    ["plot", "io", "problems"],
    ["cli"],
]


def test_no_import_points_up():
    root = Path(jaxbellman.__file__).parent
    height = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path in root.rglob("*.py"):
        own = path.relative_to(root).with_suffix("").parts[0]
        for target in re.findall(r"from jaxbellman(?:\.| import )(\w+)", path.read_text("utf-8")):
            assert own.startswith("__") or height[target] <= height[own], (path, target)
