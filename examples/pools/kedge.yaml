format: 1
site: rack
proxmox:
  lab:
    endpoints: [pve1.lab.example, pve2.lab.example, pve3.lab.example]
    token: {secret: proxmox.token}
    overcommit: 1.25
