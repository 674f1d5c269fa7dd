"""Reads YAML without guessing types.

YAML 1.1 reads `100:16` as 6016, `010` as 8, `no` as false and `1e-4` as a string. Here every scalar but null stays
the text that was written, and the type of its field decides what it means.
"""

import codecs
from pathlib import Path
from typing import Any

import yaml

from mimotrain.pretrain.config.errors import ConfigError

NULLS = ("", "~", "null", "Null", "NULL")


class _TextLoader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        guessed = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if guessed else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
            if key.value in lines:
                problem = f"{key.value} is already set on line {lines[key.value]}; keep one of the two"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


def parse(text: str, where: str) -> Any:
    """Returns the value of a YAML document. `where` names it in errors."""
    try:
        # Editors and copied snippets leave stray `---` lines, which start empty documents.
        documents = [document for document in yaml.load_all(text, _TextLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        if r"'\t'" in problem:
            problem = "YAML takes no tab here; use spaces"
        elif error.context and error.context_mark:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        before, no_break_space, _ = text.partition("\N{NO-BREAK SPACE}")
        if no_break_space:
            problem += f". Line {before.count('\n') + 1} holds a no-break space, which YAML does not take for a space"
        raise ConfigError(f"{where}{line}: {problem}.") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{where} is not YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise ConfigError(f"{where} holds {len(documents)} YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def read(path: Path) -> dict[str, Any]:
    """Returns the keys and values in a UTF-8 or UTF-16 file."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    values = parse(text, str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} holds no settings. A config is lines of `key: value`.")
    return values
