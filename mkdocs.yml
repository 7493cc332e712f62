site_name: pov-prompts
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks: [scripts/site_pages.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_signature_annotations: true
            docstring_options: {warn_unknown_params: false}
nav:
  - index.md
  - Start here: [commands.md, new-camera.md, python.md, data.md, results.md]
  - More ways in: [live.md, recordings.md, preparing.md, recipes.md, hosts.md, long-videos.md]
  - Evidence: [method.md, speed.md, long-videos-results.md, citations.md]
  - Reference: [command-reference.md, api-reference.md, formats.md, limits.md, changelog.md]
  - Developing: [architecture.md]
