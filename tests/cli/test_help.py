import argparse

import pytest

from vitforge.cli.arguments import make_parser

(COMMANDS,) = (
    action.choices
    for action in make_parser()._actions
    if isinstance(action, argparse._SubParsersAction)
)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_says_what_it_is_for(command):
    """Naming only a default, or only the choices, does not count."""
    parser = COMMANDS[command]
    for action in parser._actions:
        phrase = (action.help or "").partition("default:")[0].replace("%(choices)s", "")
        assert len(phrase.split()) >= 4, action.option_strings or action.dest
    assert parser.description in parser.format_help()
