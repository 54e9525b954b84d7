# Cilium is the CNI.
apiVersion: v1alpha1
kind: KubeFlannelCNIConfig
$patch: delete
