apiVersion: 1
providers:
  - name: rlfleet
    type: file
    options:
      path: /etc/rlfleet/dashboards
