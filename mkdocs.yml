site_name: Stoker
site_description: Shuffled, padded batches for training loops
site_dir: build/site
strict: true
# The site works from a folder, and asks nothing of any other host.
use_directory_urls: false
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, examples, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black, accent: deep orange }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black, accent: deep orange }

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            filters: ["!^_", "^__(call|getitem|iter|len)__$"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
