apiVersion: v1
kind: Service
metadata:
  name: policy
  labels:
    app.kubernetes.io/name: policy
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
spec:
  clusterIP: None # the name resolves to every replica, and the trainer pushes to each
  publishNotReadyAddresses: true # the trainer has its own heartbeat, and waits for one that says it is loading
  selector:
    app.kubernetes.io/name: policy
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy
spec:
  replicas: 1
  strategy:
    type: Recreate # a rolling update needs a spare GPU, and would mix two models
  selector:
    matchLabels:
      app.kubernetes.io/name: policy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: policy
    spec:
      containers:
        - name: main
          image: tokenwire-cpu:0.1.0
          args: [serve, policy, --recipe=/recipe/recipe.toml, --host=0.0.0.0]
          resources:
            requests: {cpu: "1", memory: 2Gi, ephemeral-storage: 1Gi}
            limits: {cpu: "4", memory: 4Gi} # the CPU limit sets the number of threads
