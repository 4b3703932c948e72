# Nothing can be copied from a pod that has ended. Scale this to 1 to reach the trainer's volume.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: results
spec:
  replicas: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: results
  template:
    metadata:
      labels:
        app.kubernetes.io/name: results
    spec:
      containers:
        - name: main
          image: tokenwire-render:0.1.0
          command: [sleep, infinity]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: runs
