site_name: layerzoo
theme: readthedocs
use_directory_urls: false # so that the built pages open from a folder
strict: true
exclude_docs: "*.py"
validation:
  links:
    not_found: info # pages link to source files too; tests/test_manual.py checks every link
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/exports.py]
            allow_inspection: false # read the source, and import nothing
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            filters: ["!^_", "!^extra_repr$"]
            docstring_section_style: list
            docstring_options: {warnings: false}
