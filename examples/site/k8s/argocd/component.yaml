chart: argo-cd
repository: https://argoproj.github.io/argo-helm
after: [cilium]
# From here on, Argo CD looks after itself.
manage: once
secrets:
  apps:
    labels: {argocd.argoproj.io/secret-type: repository}
    data:
      url: https://git.example/ops/apps.git
      username: argocd
      password: {secret: argocd.gitToken}
manifests:
  after: [k8s/argocd/root.yaml]
