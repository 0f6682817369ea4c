"""The dependency order of the packages."""

import ast

from tests.helpers import ROOT

# A module imports only from its own layer and from the layers listed before it.
LAYERS = [
    "core config sweeps",
    "ops metrics corruptions",
    "estimators",
    "data",
    "encoders models methods",
    "storage features",
    "inference training",
    "tasks",
    "report pipeline",
    "api web cli main __init__",
]


def test_modules_import_only_from_lower_layers():
    layer_by_package = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
    root, upward_imports = ROOT / "phantom_jax", set()
    for path in root.rglob("*.py"):
        module = path.relative_to(root)
        layer = layer_by_package[module.parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                    if parts[0] == "phantom_jax" and layer_by_package[parts[1]] > layer:
                        upward_imports.add((module.as_posix(), parts[1]))
    assert upward_imports == set()
