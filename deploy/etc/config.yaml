# What a push must not be able to change. Paths are relative to this file.
# `systemctl reload kedge` reads it again; /usr/share/doc/kedge/operations.md explains it.

source:
  url: git@git.example:ops/site.git
  sshKeyFile: deploy-key
  knownHostsFile: known_hosts
  # allowedSigners: {ssh: allowed_signers}

# kedge only reports. Remove this line once `kedge status` shows the changes that you expect.
mode: observe

# The names under which a reverse proxy or Prometheus asks for the page and the metrics.
# allowedHosts: [kedge.example.org]

# webhook: {secretFile: webhook-secret}
# alerts:
#   - {type: slack, urlFile: slack-url}
