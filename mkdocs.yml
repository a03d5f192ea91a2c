site_name: monarch_trio
theme: readthedocs
strict: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - actors.md
  - messages.md
  - guarantees.md
  - supervision.md
  - hosts.md
  - clusters.md
  - pool.md
  - workspace.md
  - training.md
  - tensors.md
  - testing.md
  - operations.md
  - notebooks.md
  - security.md
  - performance.md
  - architecture.md
  - monarch.md
  - api.md
