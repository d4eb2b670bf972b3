site_name: cosmos3
# `make docs` copies the pages there, so that links such as ../CHANGELOG.md work in the site as they do in a checkout.
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from elsewhere.
extra_css: [docs/site.css]
nav:
  - README.md
  - Guides:
      - docs/first-clip.md
      - docs/faster.md
      - docs/datasets.md
      - docs/robots.md
      - docs/serving.md
      - docs/many-gpus.md
      - docs/checkpoints.md
  - Reference:
      - docs/reference/request-fields.md
      - docs/reference/modes.md
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/routes.md
      - docs/reference/files.md
      - docs/reference/checkpoint-formats.md
      - docs/reference/gpus.md
      - docs/reference/hosts.md
  - The project:
      - docs/benchmarks.md
      - CHANGELOG.md
      - docs/architecture.md
      - CONTRIBUTING.md
