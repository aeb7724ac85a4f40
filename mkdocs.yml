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

nav:
  - README.md
  - docs/README.md
  - Start here:
      - docs/tutorial.md
      - docs/concepts.md
  - Guides:
      - docs/pre-training.md
      - docs/fine-tuning.md
      - docs/media.md
      - docs/when-a-run-goes-wrong.md
  - Reading data:
      - docs/formats.md
      - docs/stores.md
      - docs/cache.md
  - Formats:
      - docs/mds.md
      - docs/huggingface.md
      - docs/parquet.md
      - docs/lance.md
      - docs/tokens.md
      - docs/array-record.md
      - docs/text.md
      - docs/webdataset.md
      - docs/folders.md
  - Pipelines:
      - docs/datasets.md
      - docs/samplers.md
      - docs/mixing.md
      - docs/tokenizing.md
      - docs/tokenizers.md
      - docs/packing.md
      - docs/raw-text.md
      - docs/bucketing.md
      - docs/transforms.md
  - Training:
      - docs/loaders.md
      - docs/pytorch.md
      - docs/trainers.md
      - docs/torchtitan.md
      - docs/jax.md
      - docs/clusters.md
  - Tools:
      - docs/config.md
      - docs/cli.md
      - docs/writing.md
  - Switching:
      - docs/from-streaming.md
      - docs/from-modernbert.md
      - docs/from-grain.md
      - docs/from-lance.md
      - docs/from-datasets.md
      - docs/from-webdataset.md
  - In depth:
      - docs/api.md
      - docs/extending.md
      - docs/order.md
      - docs/state.md
      - docs/architecture.md
      - docs/benchmarks.md
  - CHANGELOG.md
