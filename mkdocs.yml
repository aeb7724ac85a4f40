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

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: public
            docstring_options: {warnings: false} # one entry may describe several arguments
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
