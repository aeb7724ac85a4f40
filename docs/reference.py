"""A hook for MkDocs, which adds to api.md the docstring of each name in its tables. Tests read the same tables."""

import re
from pathlib import Path

ROW = re.compile(r"^(\| \[?`([\w.]+)`[^|]*\| )(.*) \|$", re.MULTILINE)
NAME = re.compile(r"`(\w+)`")
NEVER_CALLED = ("Dataset", "PreparedLoader", "TrackedLoader")  # users get these from functions


def public_names():
    """Returns the members of each public name, by module."""
    tables = {}
    for _, owner, names in ROW.findall(Path(__file__).with_name("api.md").read_text()):
        tables.setdefault(owner, []).extend(NAME.findall(names))
    modules = [owner for owner in tables if owner.startswith("feedline")]
    return {module: {name: tables.get(name, []) for name in tables[module]} for module in modules}


def on_page_markdown(markdown, page, **_):
    if page.file.name != "api":
        return markdown
    paths, entries = {}, []
    for module, names in public_names().items():
        entries.append(f"## `{module}`")
        for name, members in names.items():
            paths[name] = path = f"{module}.{name}"
            shown = members or False
            options = {"members": shown, "inherited_members": shown, "merge_init_into_class": name not in NEVER_CALLED}
            entries.append(f"::: {path}\n    options: {options}")

    def with_links(row):
        start, owner, names = row.groups()
        return start + NAME.sub(rf"[`\1`](#{paths.get(owner, owner)}.\1)", names) + " |"

    return "\n\n".join([ROW.sub(with_links, markdown), *entries])
