#!/bin/sh
# Prepares Debian for kubeadm. The argument is the version of Kubernetes.
set -eu
repository=https://pkgs.k8s.io/core:/stable:/v${1%.*}/deb/

printf '%s\n' overlay br_netfilter > /etc/modules-load.d/kubernetes.conf
modprobe --all overlay br_netfilter
echo 'net.ipv4.ip_forward = 1' > /etc/sysctl.d/90-kubernetes.conf
sysctl --system

# Debian's own config looks for the CNI's plugins where Kubernetes does not put them.
cat > /etc/containerd/config.toml << 'END'
version = 2
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = true}
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
END
systemctl restart containerd

curl --fail --silent --show-error --location --retry 5 --output /etc/apt/keyrings/kubernetes.asc "${repository}Release.key"
echo "deb [signed-by=/etc/apt/keyrings/kubernetes.asc] $repository /" > /etc/apt/sources.list.d/kubernetes.list
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes "kubelet=$1-*" "kubeadm=$1-*" "kubectl=$1-*"
apt-mark hold kubelet kubeadm kubectl
