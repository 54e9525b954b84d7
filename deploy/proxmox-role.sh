#!/bin/sh
# Run as root on one Proxmox VE host. It makes kedge's role, user and token, and prints the token's secret once.
# docs/proxmox.md says which privileges a site can do without.
set -eu

case $(pveversion) in
    pve-manager/8.*) agent=VM.Monitor ;;
    *) agent=VM.GuestAgent.Audit ;;
esac

pveum role add Kedge --privs "Datastore.Allocate Datastore.AllocateSpace Datastore.AllocateTemplate Datastore.Audit \
  Mapping.Modify Mapping.Use Pool.Allocate Pool.Audit SDN.Allocate SDN.Audit SDN.Use Sys.AccessNetwork Sys.Audit \
  Sys.Console Sys.Modify Sys.Syslog VM.Allocate VM.Audit VM.Clone VM.Config.CDROM VM.Config.CPU VM.Config.Cloudinit VM.Config.Disk \
  VM.Config.HWType VM.Config.Memory VM.Config.Network VM.Config.Options VM.Migrate VM.PowerMgmt $agent"
pveum user add kedge@pve
pveum acl modify / --users kedge@pve --roles Kedge
pveum user token add kedge@pve gitops --privsep 0
