#cloud-config
package_update: true
packages: [podman, qemu-guest-agent]
# The disk outlives the VM, and one that has a file system is left as it is.
fs_setup:
  - {device: /dev/vda, partition: none, filesystem: ext4, overwrite: false}
mounts:
  - [/dev/vda, /srv/garage]
write_files:
  - path: /etc/garage.toml
    permissions: '0600'
    content: |
      metadata_dir = "/srv/garage/meta"
      data_dir = "/srv/garage/data"
      db_engine = "sqlite"
      replication_factor = 1
      rpc_bind_addr = "127.0.0.1:3901"
      rpc_public_addr = "127.0.0.1:3901"
      rpc_secret = "${kedge:secret:s3.rpc}"
      [s3_api]
      s3_region = "garage"
      api_bind_addr = "${kedge:vm.address}:3900"
  - path: /etc/containers/systemd/garage.container
    content: |
      [Container]
      Image=docker.io/dxflrs/garage:v2.2.0
      ContainerName=garage
      Network=host
      Volume=/etc/garage.toml:/etc/garage.toml:ro
      Volume=/srv/garage:/srv/garage
      [Install]
      WantedBy=multi-user.target
runcmd:
  - systemctl start qemu-guest-agent
  - systemctl daemon-reload
  - systemctl start garage
  - garage() { podman exec garage /garage "$@"; }
  - for try in $(seq 60); do garage status && break; sleep 2; done
  # On a kept disk all this is there already.
  - garage bucket info backups && exit
  - garage layout assign --zone one --capacity 200G "$(garage node id --quiet | cut -c 1-16)"
  - garage layout apply --version 1
  - garage key import --yes ${kedge:secret:s3.id} ${kedge:secret:s3.key} > /dev/null
  - garage bucket create backups
  - garage bucket allow --read --write backups --key ${kedge:secret:s3.id}
