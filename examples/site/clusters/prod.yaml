talos:
  version: {file: talos/version}
  contract: v1.14
  schematic: talos/schematic.yaml
  patches:
    controlplane: [talos/no-flannel.yaml]
kubernetes:
  version: 1.36.5
network: {bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, vip: 192.0.2.10}
vm: {template: 9100, storage: ceph, cpu: x86-64-v3, cores: 2, memory: 4GiB, disk: 40}
ha: true
components: [cilium, cert-manager, argocd]
policy:
  after: [staging]
  soak: 24h
  window: {start: "30 1 * * sun", duration: 4h, timezone: Europe/Lisbon}
  snapshots: {schedule: "0 */6 * * *"}
nodes:
  prod-cp1: {role: controlplane, host: pve1, ip: 192.0.2.11, vmid: 211}
  prod-cp2: {role: controlplane, host: pve2, ip: 192.0.2.12, vmid: 212}
  prod-cp3: {role: controlplane, host: pve3, ip: 192.0.2.13, vmid: 213}
  prod-w1: {role: worker, host: pve1, ip: 192.0.2.21, vmid: 221, vm: {cores: 8, memory: 16GiB}}
  prod-w2: {role: worker, host: pve2, ip: 192.0.2.22, vmid: 222, vm: {cores: 8, memory: 16GiB}}
