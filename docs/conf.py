"""Sphinx configuration. Build the manual with `sphinx-build --fail-on-warning docs docs/_build`."""

import re
from pathlib import Path

import hopool

project = "hopool"
release = hopool.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_typehints = "none"  # The docstrings give the types, with array shapes.
autodoc_inherit_docstrings = False  # scikit-learn's docstrings refer to its own manual.
napoleon_google_docstring = False
napoleon_use_ivar = True
# Render types as text: Sphinx would resolve `n_images` in an array shape as a reference to an attribute.
napoleon_use_param = False
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"hopool {release}"
html_show_copyright = False


def unlink_repository_paths(app, document_name, source):
    """Render links to repository paths outside docs/ as text. A link to a missing path stays, and fails the build."""

    def replace_link(match):
        return match["text"] if Path(app.srcdir, match["path"]).exists() else match[0]

    source[0] = re.sub(r"\[(?P<text>[^\]]+)\]\((?P<path>\.\./[^)]+)\)", replace_link, source[0])


def setup(app):
    app.connect("source-read", unlink_repository_paths)
