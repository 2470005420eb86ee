"""The public surface is what the manual shows, and each public call says how to use it."""

import ast
import importlib
import inspect
import re
import textwrap
from importlib.metadata import distribution

import ckptreg
from ckptreg import hookspecs
from support.runs import ROOT

PROJECTS = [f"ckptreg_{name}" for name in ("swin", "ovsegmentor", "softgroup", "xclip")]
MODULES = ["ckptreg", "ckptreg.surgery", "ckptreg.tools", "ckptreg.testing", *PROJECTS]
# These keep the signatures of the source projects' functions, so they need only be listed.
DROP_INS = [f"{name}.compat" for name in PROJECTS]
# The reference is made from the docstrings, so it would show any name at all.
NOT_THE_MANUAL = ("api.md", "architecture.md")
HOOKS = dict(inspect.getmembers(hookspecs, inspect.isfunction))
# Methods that the library calls, and that the hook or torch's protocol already describes.
CALLBACKS = {*HOOKS, "state_dict", "load_state_dict"}


def exported(modules):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def is_ours(value):
    """False for what comes from another library, such as a method that a Mapping inherits."""
    function = value.fget if isinstance(value, property) else value
    return str(getattr(function, "__module__", "")).startswith("ckptreg")


def public_api():
    """Each exported name with its value, and the methods and properties of the classes."""
    for name, value in exported(MODULES):
        yield name, value
        if inspect.isclass(value) and not issubclass(value, BaseException):
            for member, found in inspect.getmembers(value):
                is_callable = inspect.isroutine(found) or isinstance(found, property)
                if is_callable and is_ours(found) and member[0] != "_" and member not in CALLBACKS:
                    yield f"{name}.{member}", found


def words_shown_as_code():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages if page.name not in NOT_THE_MANUAL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))))


def missing_sections(value):
    """What the docstring of a function, class or property should say and does not."""
    text = inspect.getdoc(value) or ""
    missing = [] if text else ["a docstring"]
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function) or function.__code__.co_filename == "<string>":
        return missing  # A property, or a dataclass, whose constructor is generated.
    if inspect.isclass(value) and issubclass(value, BaseException):
        return missing  # Users catch these, and do not make them.
    signature = inspect.signature(function)
    described = " ".join(re.findall(r"(?m)^    ([\w*, ]+):", text.partition("Args:")[2]))
    missing += [
        f"Args: {name}"
        for name in signature.parameters
        if name not in ("self", "cls", *re.findall(r"\w+", described))
    ]
    if signature.return_annotation not in (None, "None") and "Returns:" not in text:
        missing.append("Returns")
    body = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    if any(isinstance(node, ast.Raise) for node in body) and "Raises:" not in text:
        missing.append("Raises")
    return missing


def test_the_manual_shows_every_public_name():
    names = [name for name, _ in (*public_api(), *exported(DROP_INS))]
    names += [*HOOKS, "MMEngineHook", "MMCVHook", "LightningCallback", "TransformersCallback"]
    names += [point.name for point in distribution("ckptreg").entry_points]
    shown = words_shown_as_code()
    assert [name for name in names if name.rpartition(".")[2] not in shown] == []


def test_public_calls_describe_their_arguments_results_and_errors():
    found = {name: missing_sections(value) for name, value in public_api() if is_ours(value)}
    assert {name: missing for name, missing in found.items() if missing} == {}


def test_a_docstring_that_leaves_something_out_is_noticed():
    def halve(number: int, exact: bool) -> int:
        """Halve a number.

        Args:
            number: What to halve.
        """
        if exact and number % 2:
            raise ckptreg.ConfigError("The number is odd.")
        return number // 2

    assert missing_sections(halve) == ["Args: exact", "Returns", "Raises"]
