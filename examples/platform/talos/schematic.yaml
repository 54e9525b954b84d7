customization:
  systemExtensions:
    officialExtensions: [siderolabs/qemu-guest-agent]
