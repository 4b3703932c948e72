apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-pod
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or a Service named vllm would set VLLM_PORT
      shareProcessNamespace: true # as PID 1, a process would ignore SIGTERM until it has a handler, and reap nothing
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: main
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          envFrom:
            - configMapRef:
                name: settings
          env:
            # No overlay makes this Secret, so there is no key that others know. Without it no container starts.
            - name: TOKENWIRE_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenwire, key: TOKENWIRE_API_KEY}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenwire, key: HF_TOKEN, optional: true}
          volumeMounts:
            - {name: recipe, mountPath: /recipe, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/tokenwire}
      volumes:
        - name: recipe
          configMap:
            name: recipe
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
