format: 1
site: kubeadm
proxmox:
  lab:
    endpoints: [pve1.lab.example, pve2.lab.example]
    token: {secret: proxmox.token}
    vms:
      control:
        <<: &debian
          image:
            url: https://images.example/debian-13-genericcloud-amd64.qcow2
            checksum: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
          storage: local-lvm
          cores: 2
          memory: 4GiB
          disk: 32
          # Its answer tells kedge that the ISO with the secrets can go.
          agent: true
          user: admin
          sshKeys: [ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIP47jvX06lPMudNPQ0tM3+D0zJCqSC3ywWxV8+l6ePy6 admin@lab.example]
          dns: [192.0.2.1]
          onboot: true
        userData: vms/control.yaml
        nics: {net0: {bridge: vmbr0, ip: 192.0.2.10/24, gateway: 192.0.2.1}}
      worker:
        <<: *debian
        replicas: 2
        needs: [control]
        userData: vms/worker.yaml
        nics: {net0: {bridge: vmbr0, ip: 192.0.2.21/24, gateway: 192.0.2.1}}
