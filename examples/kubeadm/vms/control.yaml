#cloud-config
package_update: true
packages: [containerd, curl, qemu-guest-agent]
write_files:
  - path: /etc/kubeadm/install.sh
    content: ${kedge:file:vms/install.sh}
  # kubeadm uses a CA that it finds, so the workers can know it beforehand.
  - path: /etc/kubernetes/pki/ca.crt
    content: ${kedge:secret:kubeadm.caCertificate}
  - path: /etc/kubernetes/pki/ca.key
    permissions: '0600'
    content: ${kedge:secret:kubeadm.caKey}
  - path: /etc/kubeadm/config.yaml
    permissions: '0600'
    content: |
      apiVersion: kubeadm.k8s.io/v1beta4
      kind: InitConfiguration
      localAPIEndpoint:
        advertiseAddress: ${kedge:vm.address}
      bootstrapTokens:
        # It never expires, so that a worker which is added later can join.
        - token: ${kedge:secret:kubeadm.token}
          ttl: 0s
      ---
      apiVersion: kubeadm.k8s.io/v1beta4
      kind: ClusterConfiguration
      kubernetesVersion: v${kedge:file:kubernetes-version}
      networking:
        podSubnet: 10.244.0.0/16
runcmd:
  - set -e
  - systemctl start qemu-guest-agent
  - sh /etc/kubeadm/install.sh ${kedge:file:kubernetes-version}
  - kubeadm init --config /etc/kubeadm/config.yaml --skip-token-print
  - kubectl --kubeconfig /etc/kubernetes/admin.conf apply --filename https://github.com/flannel-io/flannel/releases/download/v0.27.4/kube-flannel.yml
