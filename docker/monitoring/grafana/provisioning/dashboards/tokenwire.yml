apiVersion: 1
providers:
  - name: tokenwire
    type: file
    options: {path: /etc/grafana/dashboards}
