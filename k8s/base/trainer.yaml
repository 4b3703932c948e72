# Rank 0's pod alone: it has the metrics, and other nodes meet there.
apiVersion: v1
kind: Service
metadata:
  name: trainer
  labels:
    app.kubernetes.io/name: trainer
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9000"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: trainer
    batch.kubernetes.io/job-completion-index: "0"
  ports:
    - {name: metrics, port: 9000, targetPort: metrics}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimitPerIndex: 4
  maxFailedIndexes: 0
  podReplacementPolicy: Failed # the new pod starts only once the old one has saved and ended
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction or a preemption
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore # SIGTERM, or a node that stopped because another did
        onExitCodes: {containerName: main, operator: In, values: [143]}
      - action: FailJob # bad input would be bad again
        onExitCodes: {containerName: main, operator: In, values: [2]}
  successPolicy:
    rules:
      - succeededIndexes: "0"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainer
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # for the step in hand and a checkpoint
      containers:
        - name: main
          image: tokenwire-cpu:0.1.0
          args:
            - train
            - /recipe/recipe.toml
            - --out=/runs/$(RUN)
            - --resume
            - --set=render.url=http://render:8000
            - --set=policy.urls=["http://policy:8000"]
            - --set=policy.patience=3600 # a pod that waits for a node or an image cannot say that it is loading
            - --set=monitor.host=0.0.0.0
            - --set=monitor.port=9000
          env:
            - {name: HF_HOME, value: /runs/.models} # so that a new pod downloads nothing
          ports:
            - {name: metrics, containerPort: 9000}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "4", memory: 6Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: runs
