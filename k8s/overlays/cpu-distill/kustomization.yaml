# On-policy distillation from a teacher, on nodes without a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../../base]

configMapGenerator:
  - name: recipe
    behavior: replace
    files: [recipe.toml]

replicas:
  - {name: teacher, count: 1}
