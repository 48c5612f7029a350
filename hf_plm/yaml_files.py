"""YAML that users write. Values stay the text that was typed, so `1.50` and `no` can be names."""

from typing import Any

import yaml

from hf_plm.errors import UsageError, quoted


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:  # PyYAML would keep the last in silence.
                raise yaml.MarkedYAMLError(problem=f"{quoted(key.value)} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def parse_yaml(content: bytes, name: str) -> dict[str, Any]:
    try:
        values = yaml.load(content, _Loader) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"on line {mark.line + 1}, {getattr(error, 'problem', '')}" if mark else str(error).partition("\n")[0]
        raise UsageError(f"{name} is not valid YAML: {problem}. Write it as lines of `name: value`.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{name} holds {quoted(values)}. Write it as lines of `name: value`.")
    return {str(key): value for key, value in values.items()}
