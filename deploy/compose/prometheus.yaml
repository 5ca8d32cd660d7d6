global:
  scrape_interval: 5s
  evaluation_interval: 10s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: rlfleet
    static_configs:
      - targets: ["parameter-server:8080", "replay:8080", "learner:8080"]
    # A static name would reach only one replica. The evaluator answers to this name too.
    dns_sd_configs:
      - {names: [actor], type: A, port: 8080, refresh_interval: 5s}
