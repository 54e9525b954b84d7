#cloud-config
package_update: true
packages: [dnsmasq, nftables, qemu-guest-agent]
write_files:
  - path: /etc/sysctl.d/90-router.conf
    content: |
      net.ipv4.ip_forward = 1
  - path: /etc/nftables.conf
    defer: true
    content: |
      flush ruleset
      define uplink = eth0
      define clusters = { eth1, eth2 }
      # The bastion, or the hosts' network, routes to the clusters through this VM.
      define operators = 203.0.113.0/24
      table inet router {
        chain forward {
          type filter hook forward priority filter; policy drop;
          ct state established,related accept
          iifname $clusters accept
          iifname $uplink ip saddr $operators accept
        }
        chain postrouting {
          type nat hook postrouting priority srcnat;
          iifname $clusters oifname $uplink masquerade
        }
      }
  - path: /etc/dnsmasq.d/clusters.conf
    content: |
      bind-dynamic
      listen-address=${kedge:vm.net1.address},${kedge:vm.net2.address}
runcmd:
  - systemctl start qemu-guest-agent
  - sysctl --system
  - systemctl enable --now nftables
