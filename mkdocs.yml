site_name: shoestring
site_description: Train on a byte budget.
site_dir: build/site
use_directory_urls: false  # so that the site also works from the disk
exclude_docs: |
  /site/*
  !/site/extra.css
extra_css: [site/extra.css]
not_in_nav: /source/
hooks: [docs/site/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Nothing is fetched from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_section_style: list
            docstring_options: {returns_named_value: false, returns_multiple_items: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: [compress, extract, unpack_parameters]  # from private classes
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Concepts: concepts.md
  - Installing: install.md
  - Guides:
      - Flower: guides/flower.md
      - guides/secure-aggregation.md
      - Your own federated loop: guides/federated.md
      - guides/sync.md
      - guides/trainer.md
      - guides/accelerate.md
      - guides/lightning.md
      - guides/sharded.md
      - guides/torchft.md
      - DDP: guides/ddp.md
      - guides/diloco.md
      - hivemind: guides/hivemind.md
      - guides/weight-sync.md
      - guides/patches.md
      - guides/checkpoints.md
      - guides/activations.md
      - guides/optimizer-state.md
      - guides/named-codecs.md
      - guides/cpp.md
  - Python API:
      - api/shoestring.md
      - api/torch.md
      - api/transformers.md
      - api/accelerate.md
      - api/lightning.md
      - api/flower.md
      - api/hivemind.md
      - api/recompute.md
      - api/placement.md
      - api/summable.md
      - api/fl4health.md
  - Reference:
      - reference/cli.md
      - reference/tensors.md
      - reference/budgets.md
      - reference/feedback.md
      - reference/codecs.md
      - reference/checkpoints.md
      - reference/stores.md
      - reference/flower.md
      - reference/recompute.md
      - reference/shampoo.md
      - reference/limits.md
      - performance.md
      - format.md
  - Project:
      - architecture.md
      - changelog.md
      - contributing.md
