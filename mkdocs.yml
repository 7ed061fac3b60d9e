site_name: jdrop
theme:
  name: material
  font: false
nav:
  - index.md
  - your-model.md
  - flax.md
  - variants.md
  - attention.md
  - gpu.md
  - softmax.md
  - recurrent.md
  - uncertainty.md
  - recipes.md
  - sharding.md
  - examples.md
  - porting.md
  - guarantees.md
  - performance.md
  - stream.md
  - evidence.md
  - api.md
  - develop.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_source: false
            separate_signature: true
            docstring_section_style: list
            merge_init_into_class: true
            show_if_no_docstring: false
            filters: ["!^_", "^__call__$"]
