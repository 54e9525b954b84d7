format: 1
site: platform
proxmox:
  lab:
    # The bastion reaches only SSH, so these are dialled from the tunnel's far end.
    endpoints: [pve1.lab.example, pve2.lab.example]
    tunnel: kedge@pve1.lab.example
    token: {secret: proxmox.token}
    sdn:
      zones:
        k8s: {type: vxlan, peers: [203.0.113.11, 203.0.113.12, 203.0.113.13, 203.0.113.14], mtu: 8950}
      vnets:
        mgmt: {zone: k8s, tag: 5000, subnets: {192.0.2.0/24: {gateway: 192.0.2.1}}}
        apps: {zone: k8s, tag: 5001, subnets: {198.51.100.0/24: {gateway: 198.51.100.1}}}
    cephPools:
      k8s: {size: 3, minSize: 2}
    vms:
      router:
        image: &debian
          url: https://images.example/debian-13-genericcloud-amd64.qcow2
          checksum: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
        storage: k8s
        cores: 2
        memory: 2GiB
        disk: 16
        user: admin
        sshKeys: &keys [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIP47jvX06lPMudNPQ0tM3+D0zJCqSC3ywWxV8+l6ePy6 admin@lab.example]
        dns: [203.0.113.1]
        userData: vms/router.yaml
        agent: true
        nics:
          net0: {bridge: vmbr0, ip: 203.0.113.254/24, gateway: 203.0.113.1}
          net1: {bridge: mgmt, ip: 192.0.2.1/24}
          net2: {bridge: apps, ip: 198.51.100.1/24}
        startup: 1
        protection: true
        ha: true
      # A real one belongs on other hardware: this one is lost together with the clusters that it backs up.
      backup:
        image: *debian
        host: pve4
        storage: local-lvm
        memory: 2GiB
        disk: 16
        disks: {virtio0: {size: 200, keep: true}}
        user: admin
        sshKeys: *keys
        dns: [203.0.113.1]
        userData: vms/backup.yaml
        agent: true
        nics: {net0: {bridge: vmbr0, ip: 203.0.113.253/24, gateway: 203.0.113.1}}
        onboot: true
