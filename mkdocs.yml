# Zensical reads this file, in the format of MkDocs.
site_name: softlogit
site_description: Multinomial logistic regression for multicore CPUs
use_directory_urls: false

nav:
  - Home: index.md
  - Installing: installing.md
  - Coming from another library: migrating.md
  - Tutorials:
      - A classifier on embeddings: tutorials/embeddings.md
      - A survey, from frame to effects: tutorials/survey.md
      - Choosing genes: tutorials/genes.md
  - Guide:
      - fitting.md
      - lasso.md
      - bounds.md
      - multilabel.md
      - selection.md
      - inference.md
      - effects.md
      - diagnostics.md
      - formulas.md
      - existence.md
      - descent.md
      - large-inputs.md
      - dask.md
      - embedding.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - How it works:
      - solver.md
      - kernels.md
      - architecture.md
      - paper-bounds.md
      - references.md

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is parsed and never imported, so the site needs no compiled modules.
          paths: [src]
          options:
            allow_inspection: false
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            filters: ["!^_", "!^(of|from_statistic|from_wald|from_hotelling|with_terms)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
