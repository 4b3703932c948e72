apiVersion: v1
kind: Service
metadata:
  name: render
  labels:
    app.kubernetes.io/name: render
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
spec:
  selector:
    app.kubernetes.io/name: render
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: render
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: render
  template:
    metadata:
      labels:
        app.kubernetes.io/name: render
    spec:
      containers:
        - name: main
          image: tokenwire-render:0.1.0
          args: [serve, render, --recipe=/recipe/recipe.toml, --host=0.0.0.0]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          lifecycle:
            preStop: # until the Service has stopped sending it requests
              sleep: {seconds: 5}
---
# The Deployment has no `replicas`, or each apply would undo this.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: render
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: render}
  minReplicas: 2 # the trainer retries for only a few seconds, so one must always be there
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 100} # of the request: half of the one core that a pod can use
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: render
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: render
