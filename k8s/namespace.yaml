# Not part of any overlay, so that deleting one leaves the namespace and its Secret.
apiVersion: v1
kind: Namespace
metadata:
  name: tokenwire
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
