site_name: Paceline
site_dir: build/site
use_directory_urls: false
hooks: [docs/outside_links.py]
exclude_docs: |
  *.py
  __pycache__/

not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

markdown_extensions:
  - pymdownx.betterem
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tutorial:
      - tutorial/first-run.md
      - tutorial/own-env.md
      - tutorial/own-algorithm.md
      - tutorial/seeds.md
      - tutorial/deployment.md
      - tutorial/from-logs.md
  - How-to guides:
      - training.md
      - defaults.md
      - not-learning.md
      - reliability.md
      - sharing.md
      - experiments.md
      - off-policy.md
      - logs.md
      - sweeps.md
      - multi-agent.md
      - simulators.md
      - compiled-envs.md
      - scaling.md
      - your-algorithm.md
      - concepts.md
      - from-sb3.md
      - from-torchrl.md
  - Algorithms:
      - algorithms/index.md
      - On-policy: [algorithms/ppo.md, algorithms/a2c.md, algorithms/impala.md, algorithms/reinforce.md]
      - Off-policy:
          - algorithms/dqn.md
          - algorithms/rainbow.md
          - algorithms/sac.md
          - algorithms/flash-sac.md
          - algorithms/redq.md
          - algorithms/td3.md
          - algorithms/ddpg.md
      - Offline and imitation:
          - algorithms/bc.md
          - algorithms/td3-bc.md
          - algorithms/iql.md
          - algorithms/cql.md
          - algorithms/distill.md
      - Model-based: [algorithms/dreamer-v3.md, algorithms/dreamer.md]
      - Multi-agent: [algorithms/mappo.md, algorithms/qmix.md]
  - Reference:
      - settings.md
      - envs.md
      - collectors.md
      - replay.md
      - updates.md
      - exporting.md
      - api.md
      - performance.md
      - results.md
  - Design:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
