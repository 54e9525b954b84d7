format: 1
site: desk
proxmox:
  lab:
    endpoints: [pve1.lab.example]
    token: {secret: proxmox.token}
