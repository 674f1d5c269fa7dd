import ast
from pathlib import Path

from mimotrain import data_collate

LAYERS = [
    *("settings", "memory", "fingerprint", "modalities", "sample", "readers", "sources", "records", "chat", "index"),
    *("sample_order", "corpus", "held_out", "bad_records", "batching"),
]


def test_each_folder_imports_only_those_before_it():
    root = Path(data_collate.__file__).parent
    for path in root.rglob("[!_]*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                assert LAYERS.index(node.module.partition(".")[0]) < LAYERS.index(parts[0]), (path, node.module)
