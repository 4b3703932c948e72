apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  # These two and --nnodes are the number of pods.
  completions: 2
  parallelism: 2
  template:
    spec:
      containers:
        - name: main
          command:
            - python
            - /torchrun/torchrun.py
            - --nnodes=2
            - --nproc-per-node=gpu
            # Not an elastic rendezvous: rank 0 has to be in the pod that the Service selects.
            - --node-rank=$(NODE_RANK)
            - --master-addr=trainer
            - --master-port=29500
            - --rdzv-conf=timeout=3600 # for the last pod to get a node and its image
            - --shutdown-timeout=570 # within the grace period. The default, 30 s, would cut a checkpoint short
            - --module
            - tokenwire.cli
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: OMP_NUM_THREADS, value: "4"} # torchrun's default of 1 slows loading and exporting
          ports:
            - {name: rendezvous, containerPort: 29500}
          resources:
            requests: {cpu: "16", memory: 128Gi}
            limits: {memory: 160Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: torchrun, mountPath: /torchrun, readOnly: true}
      volumes:
        - name: torchrun
          configMap:
            name: torchrun
---
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  ports:
    - {name: rendezvous, port: 29500, targetPort: rendezvous}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: runs
spec:
  accessModes: [ReadWriteMany] # every rank writes its part of a checkpoint
  resources:
    requests:
      storage: 400Gi
