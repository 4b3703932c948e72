apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-gpu-pod
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: main
          resources:
            requests: {cpu: "3", memory: 24Gi, ephemeral-storage: 10Gi}
            limits: {cpu: null, memory: 32Gi, nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm # NCCL and vLLM's workers need more than a container's 64 MB
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
