talos:
  version: v1.14.3
  contract: v1.14
  # The agent tells kedge which address the node was leased.
  schematic:
    customization:
      systemExtensions:
        officialExtensions: [siderolabs/qemu-guest-agent]
kubernetes:
  version: 1.36.5
network: {bridge: vmbr0}
vm: {storage: local-lvm, cpu: host, cores: 4, memory: 8GiB, disk: 60}
components: [argocd]
policy:
  allowDowntime: true
nodes:
  # Reserve a lease for this MAC: a control plane's address cannot change.
  solo: {role: controlplane, mac: "BC:24:11:00:53:01"}
