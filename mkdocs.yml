# The configuration of Zensical. Build the site with `make docs`.
site_name: rlwire
docs_dir: build/manual  # docs/tools/stage_site.py writes it.
site_dir: build/site
use_directory_urls: false  # So that the site opens from disk.
extra_css: [site.css]
plugins: [offline, search]
extra:
  polyfills: [iframe-worker.js]  # Without a script of this name, `offline` downloads one.

theme:
  font: false
  features: [content.code.copy, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - How to:
      - how-to/write-an-agent.md
      - how-to/use-your-environment.md
      - how-to/use-a-training-script.md
      - how-to/parallel-copies.md
      - how-to/games.md
      - how-to/sweep.md
      - how-to/watch.md
      - how-to/resume.md
      - how-to/evaluate.md
      - how-to/use-a-trained-agent.md
      - how-to/learn-offline.md
      - how-to/transfer.md
      - how-to/report.md
      - how-to/python.md
      - how-to/servers.md
      - how-to/remote-environments.md
      - how-to/operate-a-server.md
      - how-to/deploy-a-server.md
      - how-to/cluster.md
      - how-to/gymnasium-clients.md
      - how-to/drive-an-agent.md
      - how-to/other-languages.md
      - how-to/exchange-lines.md
      - how-to/write-a-server.md
      - how-to/rl-glue.md
      - how-to/use-a-basis.md
      - how-to/add-a-component.md
      - how-to/change-a-learner.md
      - how-to/troubleshoot.md
  - Learners:
      - learners/sarsa.md
      - learners/fitted-q.md
      - learners/ibp-v.md
      - learners/bases.md
      - learners/quality.md
  - Reference:
      - Commands: reference/commands.md
      - Built-in components: reference/parts.md
      - reference/api.md
      - reference/results.md
      - reference/statistics.md
      - reference/your-code.md
      - reference/servers.md
      - reference/protocol.md
      - gRPC messages: reference/messages.md
      - reference/libraries.md
      - reference/lines.md
      - reference/games.md
      - reference/rl-glue.md
      - Conformance rules: reference/check.md
  - The project:
      - performance.md
      - papers/fourier.md
      - papers/ibp.md
      - architecture.md
      - examples.md
      - contributing.md
      - changelog.md
