chart: cilium
repository: https://helm.cilium.io
namespace: kube-system
