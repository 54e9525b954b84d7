//! The wire formats of Proxmox, Talos and Kubernetes. Nothing here decides anything.
