#cloud-config
package_update: true
packages: [containerd, curl, qemu-guest-agent]
write_files:
  - path: /etc/kubeadm/install.sh
    content: ${kedge:file:vms/install.sh}
  - path: /etc/kubeadm/ca.crt
    content: ${kedge:secret:kubeadm.caCertificate}
  # A worker talks only to a server whose certificate is from this CA.
  - path: /etc/kubeadm/discovery.yaml
    content: |
      apiVersion: v1
      kind: Config
      clusters:
        - name: ""
          cluster:
            server: https://${kedge:vms.control.address}:6443
            certificate-authority: /etc/kubeadm/ca.crt
  - path: /etc/kubeadm/config.yaml
    permissions: '0600'
    content: |
      apiVersion: kubeadm.k8s.io/v1beta4
      kind: JoinConfiguration
      discovery:
        file:
          kubeConfigPath: /etc/kubeadm/discovery.yaml
        tlsBootstrapToken: ${kedge:secret:kubeadm.token}
      timeouts:
        discovery: 30m
runcmd:
  - set -e
  - systemctl start qemu-guest-agent
  - sh /etc/kubeadm/install.sh ${kedge:file:kubernetes-version}
  - kubeadm join --config /etc/kubeadm/config.yaml
