"""Reads the YAML file of `--config`, whose keys are flags."""

from pathlib import Path
from typing import Any

import yaml

from vl_engine.errors import StartupError


def read_config(path: Path, reads_serve_config: bool = False) -> list[tuple[str, Any]]:
    """JSON is YAML too. Of a Serve config, the flags are its application's `args`."""
    try:
        content = path.expanduser().read_bytes()
        documents = [each for each in yaml.load_all(content, _ConfigLoader) if each is not None]
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        advice += " It holds a no-break space, as copied from a web page." if "\xa0".encode() in content else ""
        raise StartupError(f"{path} is not valid YAML, at line {line}: {error.problem}.{advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartupError(f"{path} is not a YAML file. Save it as UTF-8.") from None
    if len(documents) > 1 or not all(isinstance(each, dict) for each in documents):
        raise StartupError(f"{path} must hold one mapping of flags to values, such as `max-model-len: 8192`.")
    if documents and "applications" in documents[0]:
        if not reads_serve_config:
            raise StartupError(f"{path} is a Serve config. Run it with `serve run {path}`.")
        documents = [_application_args(documents[0]["applications"], path)]
    return [(str(key), value) for document in documents for key, value in document.items()]


def _application_args(applications: Any, path: Path) -> dict[str, Any]:
    listed = [each for each in applications if isinstance(each, dict)] if isinstance(applications, list) else []
    ours = [each.get("args") for each in listed if str(each.get("import_path")).startswith("vl_serve.")]
    if len(ours) != 1 or not isinstance(ours[0], dict):
        raise StartupError(f"{path} must have one application of vl_serve.app:build, with its `args`.")
    return ours[0]


class _ConfigLoader(yaml.SafeLoader):
    """Keeps each value of the file's own mapping as its text, as a flag has it: a revision 0123 is no octal number."""

    def construct_document(self, node: yaml.Node) -> Any:
        if not isinstance(node, yaml.MappingNode):
            return None if node.value == "" else node.value
        result: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value)
            if name in result:
                raise yaml.MarkedYAMLError(problem=f"{name} is given twice", problem_mark=key.start_mark)
            is_text = isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null")
            result[name] = value.value if is_text else self.construct_object(value, deep=True)
        return result
