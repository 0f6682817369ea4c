"""Parses `data.layout`, the meaning of each directory level, as in `{domain}/{label}`."""

import re

from phantom_jax.core.errors import UserError, make_unknown_name_error
from phantom_jax.data.sources.name_normalization import parse_split_name
from phantom_jax.data.sources.scanning import DirectoryPath

FIELDS = ("label", "split", "domain", "camera", "group")
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")


class Layout:
    """A compiled layout. Each level may mix fields, `*` and literal text.

    Attributes:
        has_file_pattern: Whether the last level has a suffix, and so matches the file name.
    """

    def __init__(self, pattern: str) -> None:
        levels = re.split(r"[/\\]", pattern.replace("{identity}", "{label}").strip("/\\ "))
        fields = _PLACEHOLDER.findall("".join(levels))
        for name in fields:
            if name not in FIELDS:
                raise make_unknown_name_error("field in data.layout:", name, FIELDS)
        if "label" not in fields or len(set(fields)) < len(fields):
            raise UserError(
                "data.layout must have {label}, and no field twice, as in '{domain}/{label}', "
                f"got '{pattern}'."
            )
        self.has_file_pattern = bool(re.search(r"\.(\w+|\*)$", levels[-1]))
        self._file_regex = _compile_level(levels.pop() if self.has_file_pattern else "*")
        while levels and levels[-1] == "*":  # Deeper directories always match.
            levels.pop()
        self._level_regexes = list(map(_compile_level, levels))

    def parse_path(self, directory: DirectoryPath, file_name: str) -> dict[str, str]:
        """Returns an image's field values, or an empty dict if its path does not match.

        >>> Layout("MT_{label}/*/{group}_*.jpg").parse_path(("MT_Crack", "Imgs"), "exp1_num_77.jpg")
        {'label': 'Crack', 'group': 'exp1'}
        """
        pairs = [*zip(self._level_regexes, directory, strict=False), (self._file_regex, file_name)]
        matches = [regex.fullmatch(name) for regex, name in pairs]
        if len(directory) < len(self._level_regexes) or not all(matches):
            return {}
        fields = {name: x for match in matches if match for name, x in match.groupdict().items()}
        if "split" in fields:
            fields["split"] = parse_split_name(fields["split"]).split
        return fields if all(fields.values()) else {}


def _compile_level(level: str) -> re.Pattern[str]:
    parts = _PLACEHOLDER.split(level)
    parts[::2] = [re.escape(text).replace(r"\*", ".*") for text in parts[::2]]
    parts[1::2] = [f"(?P<{name}>.+?)" for name in parts[1::2]]
    return re.compile("".join(parts), re.IGNORECASE | re.DOTALL)
