# Contracts 1.9 to 1.13. generate.rs explains `when` and `$`.
version: v1alpha1
debug: false
persist: true
machine:
  type: $role
  token: $trustdinfo.token
  ca: {crt: $certs.os.crt}
  kubelet:
    image: $image.kubelet
    defaultRuntimeSeccompProfileEnabled: true
    disableManifestsDirectory: true
  install: {disk: $disk, image: $installer, wipe: false}
  features:
    diskQuotaSupport: true
    kubePrism: {enabled: true, port: 7445}
    hostDNS: {enabled: true, forwardKubeDNSToHost: true}
cluster:
  id: $cluster.id
  secret: $cluster.secret
  controlPlane: {endpoint: $endpoint}
  clusterName: $name
  network: {dnsDomain: cluster.local, podSubnets: [10.244.0.0/16], serviceSubnets: [10.96.0.0/12]}
  token: $secrets.bootstraptoken
  ca: {crt: $certs.k8s.crt}
  discovery:
    enabled: true
    registries: {kubernetes: {disabled: true}}
---
when: {role: controlplane}
machine:
  ca: {key: $certs.os.key}
  nodeLabels: {node.kubernetes.io/exclude-from-external-load-balancers: ""}
cluster:
  aescbcEncryptionSecret: $secrets.aescbcencryptionsecret
  secretboxEncryptionSecret: $secrets.secretboxencryptionsecret
  ca: {key: $certs.k8s.key}
  aggregatorCA: {crt: $certs.k8saggregator.crt, key: $certs.k8saggregator.key}
  serviceAccount: {key: $certs.k8sserviceaccount.key}
  apiServer:
    image: $image.kube-apiserver
    admissionControl:
      - name: PodSecurity
        configuration:
          apiVersion: pod-security.admission.config.k8s.io/v1alpha1
          kind: PodSecurityConfiguration
          defaults:
            {enforce: baseline, enforce-version: latest, audit: restricted, audit-version: latest,
             warn: restricted, warn-version: latest}
          exemptions: {namespaces: [kube-system], runtimeClasses: [], usernames: []}
    auditPolicy: {apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata}]}
  controllerManager: {image: $image.kube-controller-manager}
  proxy: {image: $image.kube-proxy}
  scheduler: {image: $image.kube-scheduler}
  etcd:
    ca: {crt: $certs.etcd.crt, key: $certs.etcd.key}
---
when: {until: "1.11"}
machine:
  features: {rbac: true, stableHostname: true, apidCheckExtKeyUsage: true}
---
when: {until: "1.11", role: controlplane}
cluster:
  apiServer: {certSANs: [$host], disablePodSecurityPolicy: true}
---
when: {until: "1.12"}
machine:
  network: {}
---
when: {since: "1.12"}
machine:
  install: {grubUseUKICmdline: true}
---
when: {since: "1.12"}
kind: HostnameConfig
auto: stable
