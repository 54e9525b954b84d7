chart: oci://quay.io/jetstack/charts/cert-manager
after: [cilium]
manifests:
  after: [k8s/cert-manager/issuer.yaml]
