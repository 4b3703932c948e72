# Eleven GPUs of 80 GB: two trainer pods of four, two policy replicas and a teacher.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [../../base]
components: [../../components/gpu]

configMapGenerator:
  - name: recipe
    behavior: replace
    files: [recipe.toml]
  - name: torchrun
    files: [torchrun.py]

replicas:
  - {name: policy, count: 2}
  - {name: teacher, count: 1}

patches:
  - path: trainer.yaml
  - path: sizes.yaml
