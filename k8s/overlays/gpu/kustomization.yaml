# Fits one node with two GPUs: one trains, and one samples on vLLM.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../../base]
components: [../../components/gpu]

configMapGenerator:
  - name: recipe
    behavior: replace
    files: [recipe.toml]
