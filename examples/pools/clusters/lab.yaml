talos:
  version: v1.14.3
  contract: v1.14
  schematic:
    customization:
      systemExtensions:
        officialExtensions: [siderolabs/qemu-guest-agent]
kubernetes:
  version: 1.36.5
network: {bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, vip: 192.0.2.10, dns: [192.0.2.53]}
vm: {storage: ceph, cores: 2, memory: 4GiB, disk: 20}
pools:
  control: {role: controlplane, replicas: 3, addresses: 192.0.2.11-192.0.2.19}
  work:
    role: worker
    replicas: 2
    addresses: 192.0.2.20-192.0.2.49
    hosts: [pve2, pve3]
    vm: {cores: 4, memory: 8GiB, disk: 40}
