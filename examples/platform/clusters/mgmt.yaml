talos:
  version: {file: talos/version}
  contract: v1.14
  schematic: talos/schematic.yaml
  patches:
    controlplane: [talos/no-flannel.yaml]
kubernetes:
  version: 1.36.5
  workloadsOnControlPlanes: true
network: {bridge: mgmt, subnet: 192.0.2.0/24, gateway: 192.0.2.1, vip: 192.0.2.10, dns: [192.0.2.1]}
vm: {storage: k8s, pool: kubernetes, cpu: x86-64-v3, cores: 4, memory: 8GiB, disk: 40}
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
pools:
  cp: {role: controlplane, replicas: 3, addresses: 192.0.2.11-192.0.2.15}
