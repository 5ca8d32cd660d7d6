# `make docs` builds the manual into build/site. The site needs no network: it has no web fonts,
# and no repo_url, for which the theme would call the repository's host.
site_name: rlfleet
site_description: A distributed reinforcement-learning trainer
site_dir: build/site
use_directory_urls: false
strict: true

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections
    - search.highlight
    - search.suggest

plugins:
  - search:
      # By default only spaces and hyphens split words, so a search for MCTS would miss "(MCTS)".
      separator: '[\s\-,:;=()\[\]"`/]+|\.(?!\d)'

hooks:
  - scripts/site_hooks.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: |
  /runbook.md
  /source/

nav:
  - Home: index.md
  - Getting started:
      - getting-started/quick-start.md
      - getting-started/other-libraries.md
      - getting-started/limitations.md
  - Guides:
      - guides/environments.md
      - guides/games.md
      - guides/self-play.md
      - guides/unity.md
      - guides/networks.md
      - guides/schedules.md
      - guides/fine-tuning.md
      - guides/evaluation.md
      - guides/sweeps.md
      - guides/reports.md
      - guides/trackers.md
      - guides/reproducibility.md
      - guides/export.md
      - guides/python.md
      - guides/gpu.md
      - guides/memory.md
      - guides/scaling.md
      - guides/writing-an-agent.md
      - guides/troubleshooting.md
  - Agents:
      - agents/overview.md
      - agents/results.md
      - agents/atari.md
      - agents/r2d2.md
      - agents/dqn.md
      - agents/btr.md
      - agents/agent57.md
      - agents/ppo.md
      - agents/mpo.md
      - agents/sac.md
      - agents/muzero.md
      - agents/poca.md
  - Operations:
      - operations/machines.md
      - operations/compose.md
      - operations/kubernetes.md
      - operations/autoscaling.md
      - operations/own-code.md
      - operations/monitoring.md
      - operations/runbook.md
      - operations/redis.md
      - operations/object-storage.md
      - operations/failures.md
      - operations/security.md
      - operations/sizing.md
  - Reference:
      - reference/settings.md
      - reference/architecture.md
      - reference/code-map.md
      - reference/performance.md
      - reference/contributing.md
