site_name: clefkit
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

# The site works without a network, and when it is opened from disk.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.top, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
plugins: [search, offline]
extra:
  polyfills: [assets/iframe-worker.js]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Home: README.md
  - Start: start.md
  - Data: data.md
  - Runs: runs.md
  - Concepts: concepts.md
  - Captions: captions.md
  - Evaluating: evaluating.md
  - Reporting: reporting.md
  - Scaling: scaling.md
  - Extending: extending.md
  - Results: results.md
  - Reference:
      - Commands: reference/commands.md
      - Plugins: reference/plugins.md
      - Python API:
          - All names: reference/python.md
          - clefkit: reference/python/clefkit.md
          - clefkit.api: reference/python/api.md
          - clefkit.nn: reference/python/nn.md
          - clefkit.testing: reference/python/testing.md
          - Related types: reference/python/related.md
      - Limits: reference/limits.md
  - Architecture: architecture.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
