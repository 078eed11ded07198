site_name: jaxrnn
site_description: "Fast, exact recurrences for JAX: built-in cells, any Flax cell or your own function"
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - tutorial.md
  - Using it:
      - guide.md
      - cells.md
      - contract.md
      - ragged.md
      - own-cells.md
      - flax.md
      - interop.md
      - deployment.md
      - sharding.md
      - gpu.md
      - operators.md
  - How it works:
      - performance.md
      - architecture.md
  - API reference:
      - api/jaxrnn.md
      - api/ragged.md
      - api/nnx.md
      - api/linen.md
      - api/ops.md
      - api/interop.md
      - api/native.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
