"""Describes the public interface of the qcompile that is imported, as named lists of text."""

import dataclasses
import inspect

import click
import msgspec

import qcompile
from qcompile.cli import main
from qcompile.runtime.sampling.settings import Settings
from qcompile.serve.app import ServerOptions, make_app
from qcompile.serve.models import Offer
from qcompile.serve.protocol import ChatRequest, CompletionRequest


def describe(model, module):
    """The lists, by heading. Attributes and routes are read from a loaded model and a loaded module."""
    return {
        **_python_api(model, module),
        "settings": [_field(each) for each in msgspec.structs.fields(Settings)],
        **_commands(),
        **_server(model),
    }


def differences(released, current):
    """What a caller of the released interface would trip over, one line each."""
    found = []
    for heading, entries in released.items():
        now = current.get(heading)
        if now is None:
            found.append(f"{heading}: gone")
        elif missing := [entry for entry in entries if entry not in now]:
            found.append(f"{heading}: {', '.join(missing)} gone or changed")
        elif heading.startswith("positional") and now[: len(entries)] != entries:
            found.append(f"{heading}: the order is now {', '.join(now)}")
        elif heading.startswith("required") and now != entries:
            found.append(f"{heading}: they are now {', '.join(now)}")
    return found


def _python_api(model, module):
    lists = {"names": sorted(qcompile.__all__)}
    instances = {qcompile.Model: model, qcompile.Module: module, qcompile.Stream: model.stream([1], 1)}
    instances[qcompile.Encoder] = object.__new__(qcompile.Encoder)  # It has only the methods.
    for name in lists["names"]:
        value = getattr(qcompile, name)
        if inspect.isfunction(value):
            lists |= _parameters(name, value)
        elif dataclasses.is_dataclass(value):
            lists[f"positional fields of {name}"] = [field.name for field in dataclasses.fields(value)]
        elif issubclass(value, Exception):
            lists[f"bases of {name}"] = [base.__name__ for base in value.__mro__[1:]]
        else:
            lists |= _members(name, instances[value])
    return lists


def _members(name, instance):
    protocols = ("__call__", "__iter__", "__next__")
    members = [member for member in dir(instance) if not member.startswith("_") or member in protocols]
    lists = {f"members of {name}": members}
    for member in members:
        if not member.startswith("_") and inspect.isfunction(getattr(type(instance), member, None)):
            lists |= _parameters(f"{name}.{member}", getattr(instance, member))
    return lists


def _parameters(name, function):
    """A keyword may become positional too, so the list of keywords has both kinds."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters]
    positional = [each for each in plain if each.kind <= each.VAR_POSITIONAL]
    keywords = [each for each in plain if each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)]
    required = [each for each in plain if each.default is each.empty and not str(each).startswith("*")]
    return {
        f"positional parameters of {name}": list(map(str, positional)),
        f"keyword parameters of {name}": list(map(str, keywords)),
        f"required parameters of {name}": list(map(str, required)),
    }


def _field(field):
    if field.required:
        return field.name
    default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return field.name if isinstance(default, msgspec.Struct) else f"{field.name}={default!r}"


def _commands():
    lists = {"commands": sorted(main.commands)}
    commands = {"qcompile": main} | {f"qcompile {name}": command for name, command in main.commands.items()}
    for name, command in commands.items():
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        options = [each for each in command.params if isinstance(each, click.Option)]
        lists[f"positional arguments of {name}"] = [each.name + "..." * (each.nargs < 0) for each in arguments]
        lists[f"required arguments of {name}"] = [each.name for each in command.params if each.required]
        lists[f"flags of {name}"] = [entry for option in options for entry in _flag(option)]
    return lists


def _flag(option):
    """Each spelling, choice and default is an entry, so that more can be added."""
    long = max(option.opts, key=len)
    for spelling in (*option.opts, *option.secondary_opts):
        yield spelling if option.is_flag else f"{spelling} VALUE"
    for choice in getattr(option.type, "choices", ()):
        yield f"{long} {choice}"
    if option.multiple:
        yield f"{long} is repeatable"
    if option.envvar:
        yield f"{long} reads ${option.envvar}"
    if isinstance(option.default, str | int | float) and option.default is not False:
        yield f"{long} defaults to {option.default}"


def _server(model):
    app = make_app([Offer(name="model", load=lambda: model, context=model.context)], ServerOptions(max_queue=1))
    paths = app.openapi()["paths"]
    lists = {"routes": [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]}
    for route, request in (("/v1/chat/completions", ChatRequest), ("/v1/completions", CompletionRequest)):
        fields = [each for each in msgspec.structs.fields(request) if each.name != "settings"]
        lists[f"fields of {route}"] = list(map(_field, fields))
        lists[f"required fields of {route}"] = [each.name for each in fields if each.required]
    return lists
