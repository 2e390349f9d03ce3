"""Reads `config.pbtxt`, and points at the line of a mistake in it."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format

from inferlane.core import lfs
from inferlane.core.errors import ConfigError, LoadError
from inferlane.server.repository.config.outline import FieldPath, Outline, tokens
from inferlane_protocol.model_config_pb2 import ModelConfig

CONFIG_NAME = "config.pbtxt"


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    text: str  # empty if there is no file

    @classmethod
    def read(cls, folder: Path, variant: str = "") -> "ConfigFile":
        path = folder / "configs" / f"{variant}.pbtxt"
        if not (variant and path.exists()):
            path = folder / CONFIG_NAME
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            if path.is_symlink():
                raise LoadError(f"{path} is a link to a file that does not exist") from None
            return cls(path, "")
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        return cls(path, re.sub(r"\r\n?", "\n", _decode(path, data)))

    def parse(self) -> ModelConfig:
        try:
            return text_format.Parse(self.text, ModelConfig())
        except text_format.ParseError as error:
            raise LoadError(self._explain(error)) from None
        except RecursionError:
            raise LoadError(f"{self.path}: the config is nested too deeply") from None

    def locate(self, error: ConfigError) -> LoadError:
        """The same error, at the line of the nearest field that the file has."""
        return LoadError(self._at(self.line_of(error.path), str(error)))

    def line_of(self, path: FieldPath) -> int | None:
        lines = Outline(self.text).lines
        while path and path not in lines:
            path = path[:-1]
        return lines.get(path)

    def _explain(self, error: text_format.ParseError) -> str:
        if lfs.is_pointer(self.text.encode()):
            return self._at(1, "this is a Git LFS pointer and not the config; run git lfs pull")
        if mistake := Outline(self.text).mistake:
            return self._at(mistake.line, str(mistake))
        # Its text is "line:column : 'the line': problem", with either prefix optional.
        problem = re.sub(r"^\d+(:\d+)? : ('.*?': )?", "", str(error), flags=re.DOTALL)
        return self._at(error.GetLine(), problem)

    def _at(self, line: int | None, problem: str) -> str:
        lines = self.text.split("\n")
        if not line or line > len(lines):
            return f"{self.path}: {problem}"
        return f"{self.path}:{line}: {problem}\n    {lines[line - 1].strip()[:200]}"


def _decode(path: Path, data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        # Triton reads bytes, so a comment may be in any encoding.
        text = data.decode("utf-8-sig", "surrogateescape")
        for token, line in tokens(text):
            if re.search("[\udc80-\udcff]", token):
                raise LoadError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from error
        return data.decode("utf-8-sig", "replace")
