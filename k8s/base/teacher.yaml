apiVersion: v1
kind: Service
metadata:
  name: teacher
  labels:
    app.kubernetes.io/name: teacher
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
spec:
  selector:
    app.kubernetes.io/name: teacher
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: teacher
spec:
  replicas: 0 # an overlay whose recipe has a teacher raises this
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: teacher
  template:
    metadata:
      labels:
        app.kubernetes.io/name: teacher
    spec:
      containers:
        - name: main
          image: tokenwire-cpu:0.1.0
          args: [serve, teacher, --recipe=/recipe/recipe.toml, --host=0.0.0.0]
          resources:
            requests: {cpu: "1", memory: 3Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "4", memory: 6Gi}
