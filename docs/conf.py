"""Builds the README, the manual and the API reference as one site."""

import re

import xla_optim

project, release = "xla_optim", xla_optim.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc, include_patterns = "README", ["README.md", "docs/*.md", "docs/*.rst"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints, autodoc_inherit_docstrings = "none", False


def add_contents(app, name, source):
    """The pages come in the order of the README's table of them."""
    if name == root_doc:
        pages = re.findall(r"\]\((docs/[\w-]+)\.\w+\)", source[0].partition("## Manual")[2])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def escape_stars(app, what, name, documented, options, lines):
    """Napoleon takes `**options` for bold text where it ends a list of names."""
    lines[:] = [line.replace(", **options:", r", \*\*options:") for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", escape_stars, priority=0)
    app.connect("source-read", add_contents)
