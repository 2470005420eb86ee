"""Programs written against a release keep working. `python tests/project/test_api.py` lists it."""

import ast
import dataclasses
import importlib
import inspect
from importlib.metadata import distribution
from pathlib import Path

import ckptreg
from ckptreg import hookspecs

PROJECTS = [f"ckptreg_{name}" for name in ("swin", "ovsegmentor", "softgroup", "xclip")]
MODULES = ["ckptreg", "ckptreg.tools", "ckptreg.testing", *PROJECTS]
MODULES += [f"{name}.compat" for name in PROJECTS]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name} is a {', '.join(base.__name__ for base in value.__bases__)}"
    else:
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("ckptreg")]
        built = inspect.isfunction(value.__init__) and not getattr(value, "_is_protocol", False)
        yield name + (signature(value.__init__) if built else "")
        fields = (
            {f.name for f in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
        )
        for member in sorted({member for kind in own for member in vars(kind)} - set(fields)):
            if not member.startswith("_"):
                found = getattr(value, member)
                yield f"{name}.{member}" + (signature(found) if inspect.isroutine(found) else "")


def public_api():
    from ckptreg._cli import _ckptreg as cli

    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield "ckptreg.MMEngineHook" + signature(ckptreg.MMEngineHook.__init__)
    # From its source, since mmcv 1.x is in an environment of its own.
    source = Path(ckptreg.__file__).parent / "integrations" / "mmcv" / "_hook.py"
    nodes = ast.walk(ast.parse(source.read_text(encoding="utf-8")))
    hook = next(node for node in nodes if getattr(node, "name", "") == "MMCVHook")
    init = next(node for node in hook.body if getattr(node, "name", "") == "__init__")
    yield f"ckptreg.MMCVHook({ast.unparse(init.args)})"
    for name, hook in inspect.getmembers(hookspecs, inspect.isfunction):
        yield f"hook {name}{signature(hook)}"
    for point in sorted(distribution("ckptreg").entry_points):
        options = signature(point.load()) if point.group == "ckptreg.plugins" else ""
        yield f"{point.group}: {point.name}{options}"
    for name, command in [("", cli), *sorted(cli.commands.items())]:
        for parameter in command.params:
            yield f"$ ckptreg {name} {' '.join(parameter.opts + parameter.secondary_opts)}"


def test_the_public_api_is_the_recorded_one():
    recorded = Path(__file__).with_name("api.txt").read_text(encoding="utf-8")
    assert list(public_api()) == recorded.splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
