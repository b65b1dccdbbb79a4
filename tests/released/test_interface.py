"""A program that was written against a released function, class, argument or flag keeps working."""

import pytest
from support.released import interface
from support.released.scenarios_v1 import V1, read_recorded
from support.released.scenarios_v2 import V2


@pytest.fixture(params=[V1, V2], ids=lambda folder: folder.name)
def released(request):
    return read_recorded(request.param / "interface.json")


def assert_still_callable(released, current, is_positional):
    """Old parameters keep their places and defaults. New ones, and only those, may be left out or come later."""
    positional = [entry[0] for entry in released if is_positional(entry)]
    assert [entry[0] for entry in current if is_positional(entry)][: len(positional)] == positional
    defaults = {str(name): default for name, _, default in current}
    for name, _, default in released:
        assert default in ("required", defaults.pop(str(name))), name
    assert "required" not in defaults.values()


def test_released_names_and_arguments_remain(released):
    current = interface.names()
    assert len(released["names"]) > 50 and released["names"].keys() <= current.keys()
    for name, parameters in released["names"].items():
        assert_still_callable(parameters or [], current[name] or [], lambda entry: "POSITIONAL" in entry[1])


def test_released_commands_and_flags_remain(released):
    current = interface.flags()
    assert len(released["flags"]) >= 7
    for command, parameters in released["flags"].items():
        assert_still_callable(parameters, current[command], lambda entry: entry[1] == "argument")
