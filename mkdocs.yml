site_name: psigrad
site_description: Variational Monte Carlo on JAX, with honest error bars
use_directory_urls: false  # So that it also opens from a folder. Only its search needs a server.
plugins: [search]
extra_css: [manual.css]
theme:
  variant: classic
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight
  - pymdownx.arithmatex: {generic: true, inline_syntax: [dollar], block_syntax: [dollar]}
  - scripts.docs.formulas:MathML
  - toc:
      permalink: true
      # The same anchors as where the pages are read as plain Markdown.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Start: index.md
  - Learn:
      - learn/ground_state.md
      - learn/frustrated_magnet.md
      - learn/own_wavefunction.md
      - learn/sweep.md
      - learn/order_parameter.md
      - learn/spectrum.md
      - learn/phase_diagram.md
      - method.md
      - netket.md
  - Guide:
      - guide/config.md
      - guide/models.md
      - guide/particles.md
      - guide/continuous.md
      - guide/convert.md
      - guide/wavefunctions.md
      - guide/symmetry.md
      - guide/verdict.md
      - guide/observables.md
      - guide/projection.md
      - guide/spectra.md
      - guide/evolution.md
      - guide/python.md
      - guide/sweeps.md
      - guide/phases.md
      - guide/clusters.md
      - guide/gpu.md
  - Tools:
      - tools/gradients.md
      - tools/fast_updates.md
      - tools/estimators.md
      - tools/densities.md
  - Reference:
      - reference/config.md
      - reference/commands.md
      - reference/python.md
      - reference/conventions.md
      - reference/choices.md
      - reference/warnings.md
      - reference/files.md
      - reference/machines.md
      - reference/real_time.md
      - reference/limits.md
  - Measured:
      - measured/energies.md
      - measured/speed.md
      - measured/calibration.md
      - measured/spectra.md
      - measured/evolution.md
      - repeat.md
  - Inside:
      - architecture.md
