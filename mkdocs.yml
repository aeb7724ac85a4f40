site_name: feedline
docs_dir: .venv-docs/pages # where `make docs` gathers them
use_directory_urls: false # so that the site also works from a disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, pymdownx.betterem]

validation:
  anchors: warn
  unrecognized_links: warn

hooks: [docs/reference.py]
exclude_docs: docs/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {warnings: false} # one entry may describe several arguments
            docstring_section_style: list
            heading_level: 3
            filters: ["!^(_|to_dict$)"] # for the members of a nested class
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
