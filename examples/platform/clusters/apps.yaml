talos:
  version: {file: talos/version}
  contract: v1.14
  schematic: talos/schematic.yaml
  patches:
    controlplane: [talos/no-flannel.yaml]
kubernetes:
  version: 1.36.5
network: {bridge: apps, subnet: 198.51.100.0/24, gateway: 198.51.100.1, vip: 198.51.100.10, dns: [198.51.100.1]}
vm: {storage: k8s, pool: kubernetes, cpu: x86-64-v3, cores: 2, memory: 4GiB, disk: 40}
ha: true
needs: [router, backup]
policy:
  snapshots:
    s3:
      endpoint: http://203.0.113.253:3900
      region: garage
      bucket: backups
      accessKey: {secret: s3.id}
      secretKey: {secret: s3.key}
components: [cilium]
nodes:
  apps-cp1: {role: controlplane, host: pve1, ip: 198.51.100.11}
  apps-cp2: {role: controlplane, host: pve2, ip: 198.51.100.12}
  apps-cp3: {role: controlplane, host: pve3, ip: 198.51.100.13}
  apps-w1: {role: worker, host: pve4, ip: 198.51.100.21, vm: {memory: 8GiB}}
  apps-w2: {role: worker, host: pve1, ip: 198.51.100.22, vm: {memory: 8GiB}}
