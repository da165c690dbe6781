"""Finds and reads gin files, however an editor saved them."""

import codecs
import difflib
import inspect
import io
import pathlib
import re
import tokenize
from collections.abc import Sequence

import gin

_PACKAGE = pathlib.Path(__file__).parents[1]
# The folder is inside the package in a wheel, and beside it in a checkout.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_INCLUDE = re.compile(r"""^include +(['"])(?P<name>.+?)\1""", re.MULTILINE)
_BOUND_NAME = re.compile(r"^([\w./]+) = ", re.MULTILINE)
_UNKNOWN_PARAMETER = re.compile(r"Configurable '(.+?)' doesn't have a parameter named '(.+?)'")


def find(name: str, beside: pathlib.Path = pathlib.Path()) -> pathlib.Path:
    """Returns the file at the path `name`, or else the shipped file of that name."""
    for folder in (beside, pathlib.Path(), _SHIPPED):
        path = folder / pathlib.Path(name).expanduser()
        if path.exists():
            return path
    shipped = ", ".join(sorted(path.name for path in _SHIPPED.glob("*dqn*.gin")))
    raise FileNotFoundError(f"There is no gin file {name}. Give a path, or one of: {shipped}.")


def parse(path: pathlib.Path, bindings: Sequence[str]) -> None:
    """Gives gin a file and then `bindings`. A mistake in either is a `ValueError`."""
    _parse_file(path, ())
    for binding in bindings:
        _parse_text(binding.strip(), "--gin_param")


def unused() -> list[str]:
    """Returns the names that are bound, but that nothing built so far has read."""
    read = _BOUND_NAME.findall(gin.operative_config_str())
    return [name for name in _BOUND_NAME.findall(gin.config_str()) if name not in read]


def _parse_file(path: pathlib.Path, including: tuple[pathlib.Path, ...]) -> None:
    """Follows includes by itself, because gin's reader fails on a byte-order mark."""
    if any(path.samefile(other) for other in including):
        raise ValueError(f"{path} includes itself. Rename it, or remove the include.")
    text, start = _read(path), 0
    for include in [*_INCLUDE.finditer(text), None]:
        earlier_lines = "\n" * text.count("\n", 0, start)
        _parse_text(earlier_lines + text[start : include.start() if include else None], str(path))
        if include:
            _parse_file(find(include["name"], path.parent), (*including, path))
            start = include.end()


def _read(path: pathlib.Path) -> str:
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Outside strings gin's syntax is ASCII, so a comment in another encoding does no harm.
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text)


def _parse_text(text: str, source: str) -> None:
    file = io.StringIO(text + "\n")
    file.name = source
    try:
        gin.parse_config(file)
    except (SyntaxError, tokenize.TokenError) as error:
        line = error.lineno if isinstance(error, SyntaxError) else error.args[1][0]
        lines = text.splitlines()
        line = min(line or 1, len(lines))
        raise ValueError(
            f"Cannot read line {line} of {source}: {lines[line - 1]!r}. Write Name.parameter = "
            "value, with strings in quotes and brackets closed."
        ) from error
    except (ValueError, ImportError) as error:
        raise ValueError(f"{str(error).rstrip('^ ')}. {_advice(str(error))}") from error


def _advice(message: str) -> str:
    unknown = _UNKNOWN_PARAMETER.search(message)
    if not unknown:
        return "Check its spelling, write its full name, or import the module that defines it."
    names = list(inspect.signature(gin.get_configurable(unknown[1])).parameters)
    close = difflib.get_close_matches(unknown[2], names, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(names)}."
