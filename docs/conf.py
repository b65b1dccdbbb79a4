"""Sphinx's settings for the manual, which `make docs` builds."""

from importlib import metadata

import typer

from streamload import cli

project = "streamload"
release = metadata.version("streamload")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
html_copy_source = False

myst_heading_anchors = 3  # the anchors that a plain Markdown viewer makes
default_role = "code"  # docstrings mark code with single backticks
smartquotes = False  # quotes and dashes in docstrings are code
highlight_language = "python"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_param = False  # which lets one entry describe several arguments
toc_object_entries_show_parents = "hide"


def add_the_commands_help(app, page, source):
    if page != "reference/commands":
        return
    group = typer.main.get_command(cli.app)
    parent = group.context_class(group, info_name="streamload", terminal_width=88)
    for name, command in group.commands.items():
        text = command.get_help(command.context_class(command, parent, info_name=name))
        source[0] += f"\n## streamload {name}\n\n```text\n{text}\n```\n"


def setup(app):
    app.connect("source-read", add_the_commands_help)
