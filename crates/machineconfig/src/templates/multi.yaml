# Contract 1.14. generate.rs explains `when` and `$`.
version: v1alpha1
debug: false
persist: true
machine:
  type: $role
  token: $trustdinfo.token
  ca: {crt: $certs.os.crt}
  features: {diskQuotaSupport: true}
cluster:
  token: $secrets.bootstraptoken
---
when: {role: controlplane}
machine:
  ca: {key: $certs.os.key}
cluster:
  etcd:
    ca: {crt: $certs.etcd.crt, key: $certs.etcd.key}
---
kind: DiscoveryServiceConfig
name: default
endpoint: https://discovery.talos.dev/
---
kind: DiscoveryIdentityConfig
clusterID: $cluster.id
clusterSecret: $cluster.secret
---
when: {given: [disk]}
kind: UnattendedInstallConfig
installer: {image: $installer}
provisioning: {diskSelector: {match: $selector}, wipe: false}
---
kind: ResolverConfig
hostDNS: {enabled: true, forwardKubeDNSToHost: true}
---
kind: VolumeConfig
name: EPHEMERAL
mount: {secure: true}
---
kind: FilesystemTrimConfig
interval: 168h0m0s
---
kind: SecurityProfileConfig
workloadIsolation: true
---
kind: HostnameConfig
auto: stable
---
kind: KubeClusterConfig
clusterName: $name
endpoint: $endpoint
---
kind: KubeNodeConfig
---
when: {role: controlplane}
kind: KubeNodeConfig
labels: {node-role.kubernetes.io/control-plane: "", node.kubernetes.io/exclude-from-external-load-balancers: ""}
taints: {node-role.kubernetes.io/control-plane: NoSchedule}
---
kind: KubeletConfig
image: $image.kubelet
defaultRuntimeSeccompProfileEnabled: true
---
kind: KubeNetworkConfig
dnsDomain: cluster.local
podSubnets: [10.244.0.0/16]
serviceSubnets: [10.96.0.0/12]
---
when: {role: controlplane}
kind: KubeAPIServerCAConfig
issuingCA: {cert: $pem.certs.k8s.crt, key: $pem.certs.k8s.key}
---
when: {role: worker}
kind: KubeAPIServerCAConfig
acceptedCAs: [$pem.certs.k8s.crt]
---
kind: KubePrismConfig
port: 7445
---
when: {role: controlplane}
kind: KubeAggregatorCAConfig
issuingCA: {cert: $pem.certs.k8saggregator.crt, key: $pem.certs.k8saggregator.key}
---
when: {role: controlplane}
kind: KubeAdmissionControlConfig
name: PodSecurity
configuration:
  apiVersion: pod-security.admission.config.k8s.io/v1alpha1
  kind: PodSecurityConfiguration
  defaults:
    {enforce: baseline, enforce-version: latest, audit: restricted, audit-version: latest,
     warn: restricted, warn-version: latest}
  exemptions: {namespaces: [kube-system], runtimeClasses: [], usernames: []}
---
when: {role: controlplane}
kind: KubeAuditPolicyConfig
configuration: {apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata}]}
---
when: {role: controlplane}
kind: KubeAuthenticationConfig
configuration:
  anonymous: {enabled: true, conditions: [{path: /livez}, {path: /readyz}, {path: /healthz}]}
  jwt: []
---
when: {role: controlplane}
kind: KubeAuthorizerConfig
name: node
type: Node
---
when: {role: controlplane}
kind: KubeAuthorizerConfig
name: rbac
type: RBAC
---
when: {role: controlplane, given: [secrets.secretboxencryptionsecret]}
kind: KubeEtcdEncryptionConfig
config:
  resources:
    - resources: [secrets]
      providers:
        - secretbox: {keys: [{name: key2, secret: $secrets.secretboxencryptionsecret}]}
---
# The first provider encrypts, and the second still reads what the older key wrote.
when: {role: controlplane, given: [secrets.secretboxencryptionsecret, secrets.aescbcencryptionsecret]}
kind: KubeEtcdEncryptionConfig
config:
  resources:
    - providers:
        - {}
        - aescbc: {keys: [{name: key1, secret: $secrets.aescbcencryptionsecret}]}
---
when: {role: controlplane, given: [secrets.aescbcencryptionsecret], lacking: secrets.secretboxencryptionsecret}
kind: KubeEtcdEncryptionConfig
config:
  resources:
    - resources: [secrets]
      providers:
        - aescbc: {keys: [{name: key1, secret: $secrets.aescbcencryptionsecret}]}
---
when: {role: controlplane}
kind: KubeServiceAccountConfig
issuer: {privateKey: $pem.certs.k8sserviceaccount.key, issuerURL: $endpoint}
---
when: {role: controlplane}
kind: KubeAPIServerConfig
image: $image.kube-apiserver
---
when: {role: controlplane}
kind: KubeControllerManagerConfig
image: $image.kube-controller-manager
---
when: {role: controlplane}
kind: KubeSchedulerConfig
image: $image.kube-scheduler
---
when: {role: controlplane}
kind: KubeProxyConfig
image: $image.kube-proxy
---
when: {role: controlplane}
kind: KubeFlannelCNIConfig
backendType: vxlan
backendPort: 4789
---
when: {role: controlplane}
kind: KubeCoreDNSConfig
enabled: true
