"""Sphinx's settings. The source folder is the repository's root, so that the README is one of the pages."""

import posixpath
from urllib.parse import urlsplit

from docutils import nodes
from sphinx.util import logging

project = "keras-gpubackend"
root_doc = "docs/index"
include_patterns = ["README.rst", "CHANGELOG.rst", "docs", "docs/**"]
highlight_language = "none"
html_show_copyright = False


def resolve_links(app, doctree, docname):
    """Point each link to `page.rst#section` at the built page, and warn if its target does not exist.

    The pages link by file name because a code host does not understand Sphinx's `:doc:` and `:ref:`.
    """
    for link in doctree.findall(nodes.reference):
        url = urlsplit(link.get("refuri", ""))
        if link.get("internal") or url.scheme or not (url.path or url.fragment):
            continue
        path = posixpath.join(posixpath.dirname(docname), url.path) if url.path else f"{docname}.rst"
        page = posixpath.normpath(path).removesuffix(".rst")
        if page not in app.env.found_docs or (
            url.fragment and url.fragment not in app.env.get_doctree(page).ids
        ):
            logging.getLogger(__name__).warning("The link to %s is broken.", link["refuri"], location=link)
            continue
        link["refuri"] = url._replace(path=app.builder.get_relative_uri(docname, page)).geturl()


def setup(app):
    app.connect("doctree-resolved", resolve_links)
