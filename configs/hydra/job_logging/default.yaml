# To the terminal only, as a run's folder is made after Hydra has set logging up.
version: 1
formatters:
  simple:
    format: "[%(asctime)s][%(name)s][%(levelname)s] - %(message)s"
handlers:
  console:
    class: logging.StreamHandler
    formatter: simple
    stream: ext://sys.stderr
root:
  level: INFO
  handlers: [console]
disable_existing_loggers: false
