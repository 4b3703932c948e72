apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-server
spec:
  progressDeadlineSeconds: 5400
  template:
    spec:
      containers:
        - name: main
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # an hour to download, load and compile
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 6
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
