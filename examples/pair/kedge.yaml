format: 1
site: home
proxmox:
  lab:
    endpoints: [pve1.lab.example]
    token: {secret: proxmox.token}
