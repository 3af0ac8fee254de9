"""Jinja for users' templates, and the way back from a generated line to the line that made it."""

import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from registry.codegen.template_files import TemplateFile
from registry.core.errors import BuildError

#: Users' names are looked up under this prefix, so that they cannot hide one of ours.
PREFIX = "user:"
_MARK = re.compile("\0([^\0]*)\0([0-9]+)\0")


class _MarkLines(Extension):
    """Ends each line of a user's text with its file and number."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == "data" and (stream.name or "").startswith(PREFIX):
                *whole, last = token.value.split("\n")
                marked = [
                    f"{line}\0{stream.filename}\0{token.lineno + k}\0"
                    for k, line in enumerate(whole)
                ]
                token = token._replace(value="\n".join([*marked, last]))
            yield token


def render(
    base: jinja2.Environment,
    files: Sequence[TemplateFile],
    template: str,
    values: dict[str, Any],
    marked: bool = False,
) -> str:
    known = {PREFIX + each.name: (each.text, each.path, None) for each in files}

    def join_path(name: str, parent: str) -> str:
        return PREFIX + name if parent.startswith(PREFIX) and PREFIX + name in known else name

    assert base.loader
    loader = jinja2.ChoiceLoader([jinja2.FunctionLoader(known.get), _Compiled(base)])
    own = base.overlay(loader=loader, extensions=[_MarkLines] * marked)
    own.join_path = join_path  # type: ignore[assignment,method-assign]
    try:
        return own.get_template(template).render(entry=PREFIX + files[0].name, **values)
    except Exception as error:
        what = f"{type(error).__name__}: {getattr(error, 'message', None) or error}"
        frames = traceback.extract_tb(error.__traceback__)
        lines = [_quoted(files, each.filename, each.lineno or 1) for each in frames]
        raise BuildError(f"a template cannot be rendered ({what}){''.join(lines)}") from None


class _Compiled(jinja2.BaseLoader):
    """Our own templates, which need not be parsed again for each kernel."""

    def __init__(self, base: jinja2.Environment) -> None:
        self._base = base

    def load(self, environment: jinja2.Environment, name: str, globals: Any = None) -> Any:
        if name.partition("/")[2].startswith("custom."):  # it includes the user's
            assert self._base.loader
            return self._base.loader.load(environment, name, globals)
        return self._base.get_template(name)


def _quoted(files: Sequence[TemplateFile], path: str, number: int) -> str:
    for each in files:
        if each.path == path:
            line = "".join(each.text.split("\n")[number - 1 : number]).strip()
            return f'\n  File "{path}", line {number}\n    {line}'
    return ""


def blamed(files: Sequence[TemplateFile], marked: str, file_name: str, report: str) -> str:
    """The template's line for each place that a compiler's report gives in the generated file."""
    generated = marked.split("\n")
    places = re.findall(rf"{re.escape(file_name)}[:(]([0-9]+)[:)](?!.*warning)", report)
    marks = [_MARK.search("".join(generated[int(k) - 1 : int(k)])) for k in places]
    lines = dict.fromkeys(_quoted(files, mark[1], int(mark[2])) for mark in marks if mark)
    return "".join(list(lines)[:5]) or f'\n  File "{files[0].path}"'
