chart: argo-cd
repository: https://argoproj.github.io/argo-helm
manage: once
manifests:
  after: [k8s/argocd/root.yaml]
