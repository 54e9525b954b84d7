talos:
  version: v1.14.3
  contract: v1.14
  schematic:
    customization:
      systemExtensions:
        officialExtensions: [siderolabs/qemu-guest-agent]
kubernetes:
  version: 1.36.5
network: {bridge: vmbr0, subnet: 192.0.2.0/24, gateway: 192.0.2.1, dns: [192.0.2.53]}
vm:
  storage: local-lvm
  cpu: host
  cores: 2
  memory: 4GiB
  machine: q35
  uefi: true
  tpm: true
  disk: {size: 20, ssd: true, discard: true}
  disks:
    # Outlives its VM, and is attached again to the next one of that name.
    scsi1: {size: 16, keep: true}
  onboot: true
policy:
  allowDowntime: true
nodes:
  pair-cp1: {role: controlplane, ip: 192.0.2.11, vm: {startup: 1}}
  pair-w1: {role: worker, ip: 192.0.2.21, vm: {startup: 2, memory: 8GiB, disks: {scsi1: 64}}}
