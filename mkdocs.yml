site_name: robustopt
strict: true
theme: readthedocs
validation: {anchors: warn, omitted_files: warn}
markdown_extensions: [pymdownx.superfences, pymdownx.highlight, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins]
          options:
            {show_root_heading: true, show_source: false, heading_level: 3, preload_modules: [robustopt_io]}
nav:
  - index.md
  - install.md
  - tutorial.md
  - choosing.md
  - errors.md
  - Guides: [wrapping.md, workloads.md, transformers.md, graphs.md, tail.md, robustness.md, experiments.md, plugins.md]
  - Reference: [learners.md, files.md, configuration.md, api.md, papers.md, architecture.md, limits.md]
  - Figures: [figures.md, figures-graph.md, figures-tail.md]
