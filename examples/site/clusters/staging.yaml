talos:
  version: {file: talos/version}
  contract: v1.14
  schematic: talos/schematic.yaml
  patches:
    controlplane: [talos/no-flannel.yaml]
kubernetes:
  version: 1.36.5
network: {bridge: vmbr1, subnet: 198.51.100.0/24, gateway: 198.51.100.1}
vm: {template: 9100, storage: ceph, cpu: x86-64-v3, cores: 2, memory: 4GiB, disk: 20}
components: [cilium, cert-manager]
policy:
  allowDowntime: true
nodes:
  staging-cp1: {role: controlplane, host: pve2, ip: 198.51.100.11, vmid: 311}
  staging-w1: {role: worker, host: pve3, ip: 198.51.100.21, vmid: 321}
