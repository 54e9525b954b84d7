//! A node's state, read through COSI.

use chrono::TimeDelta;
use kedge_model::Stage;
use prost::Message;
use serde_json::Value;
use tonic::Code;
use zeroize::Zeroizing;

use super::{Error, Kind, NodeClient, empty_reply};
use crate::clients::kubernetes::pod_versions;
use kedge_base::Time;
use kedge_base::yaml;
use kedge_machineconfig::KubeComponent;
use kedge_model::{Condition, HardwareIds, PodVersions, Restarts, Version};
use kedge_sys::wire::config::MachineConfigSpec;
use kedge_sys::wire::cosi::{GetRequest, GetResponse, ListRequest, ListResponse, Resource};

pub struct StoredConfig {
    pub bytes: Zeroizing<Vec<u8>>,
    pub updated: Option<Time>,
}

impl NodeClient<'_> {
    /// The stage, and the readiness conditions that do not hold.
    pub async fn status(&self) -> Result<(Stage, Vec<Condition>), Error> {
        let status = self
            .get("runtime", "MachineStatuses.runtime", "machine")
            .await?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let unmet = status["status"]["unmetConditions"]
            .as_array()
            .into_iter()
            .flatten();
        let unmet = unmet
            .map(|it| Condition {
                name: text(&it["name"]),
                reason: text(&it["reason"]),
            })
            .collect();
        Ok((status["stage"].as_str().unwrap_or("unknown").into(), unmet))
    }

    /// `configured` is when the active config arrived. Every time here is by the node's own clock.
    pub async fn restarts(&self, configured: Option<Time>) -> Result<Restarts, Error> {
        let (specs, pods, started) = futures::try_join!(
            self.list("k8s", "KubeletSpecs.kubernetes"),
            self.list("k8s", "StaticPods.kubernetes"),
            self.started("kubelet"),
        )?;
        let came_with_config = |changed: &Time| {
            configured.is_some_and(|time| {
                (TimeDelta::zero()..TimeDelta::minutes(1)).contains(&(*changed - time))
            })
        };
        let changed = specs.first().and_then(updated).filter(came_with_config);
        let mut static_pods = std::collections::BTreeMap::<_, PodVersions>::new();
        for pod in &pods {
            let is_named = |component: &KubeComponent| {
                pod.metadata
                    .as_ref()
                    .is_some_and(|it| it.id == component.to_string())
            };
            if let Some(component) = KubeComponent::ALL.into_iter().find(is_named) {
                static_pods.insert(component, pod_versions(&spec(pod)?));
            }
        }
        Ok(Restarts {
            is_kubelet_outdated: started < changed,
            static_pods,
        })
    }

    pub async fn uuid(&self) -> Result<String, Error> {
        let system = self
            .get(
                "hardware",
                "SystemInformations.hardware",
                "systeminformation",
            )
            .await?;
        Ok(system["uuid"].as_str().unwrap_or_default().to_lowercase())
    }

    pub async fn hardware_ids(&self) -> Result<HardwareIds, Error> {
        let links = self.list("network", "LinkStatuses.net").await?;
        let links = links.iter().map(spec).collect::<Result<Vec<_>, _>>()?;
        let macs = links
            .iter()
            .filter_map(|link| link["hardwareAddr"].as_str().map(String::from))
            .collect();
        Ok(HardwareIds {
            uuid: self.uuid().await?,
            macs,
        })
    }

    pub async fn has_secure_boot(&self) -> Result<bool, Error> {
        Ok(self
            .get("runtime", "SecurityStates", "securitystate")
            .await?["secureBoot"]
            == true)
    }

    /// Works in maintenance mode too, where the Version call may not. Talos 1.9 has no such
    /// resource.
    pub async fn version_resource(&self) -> Result<Option<Version>, Error> {
        match self.get("runtime", "Versions.runtime", "version").await {
            Ok(spec) => Ok(spec["version"]
                .as_str()
                .and_then(|version| version.parse().ok())),
            Err(error) if error.code() == Some(Code::PermissionDenied) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn schematic(&self) -> Result<Option<String>, Error> {
        let extensions = self.list("runtime", "ExtensionStatuses.runtime").await?;
        let extensions = extensions.iter().map(spec).collect::<Result<Vec<_>, _>>()?;
        let schematic = extensions
            .iter()
            .find(|extension| extension["metadata"]["name"] == "schematic");
        Ok(schematic
            .and_then(|extension| extension["metadata"]["version"].as_str())
            .map(String::from))
    }

    /// The active config and, from Talos 1.10, the one on disk.
    pub async fn configs(&self) -> Result<(StoredConfig, Option<StoredConfig>), Error> {
        let resources = self.list("config", "MachineConfigs.config").await?;
        let stored = |id: &str| {
            let resource = resources
                .iter()
                .find(|resource| resource.metadata.as_ref().is_some_and(|meta| meta.id == id))?;
            let spec = MachineConfigSpec::decode(&resource.spec.as_ref()?.proto_spec[..]).ok()?;
            Some(StoredConfig {
                bytes: Zeroizing::new(spec.yaml_marshalled),
                updated: updated(resource),
            })
        };
        Ok((
            stored("v1alpha1").ok_or_else(|| empty_reply("the request for its config"))?,
            stored("persistent"),
        ))
    }

    /// The Kubernetes objects that a control plane renders from its config.
    pub async fn manifests(&self) -> Result<Vec<Value>, Error> {
        let manifests = self.list("controlplane", "Manifests.kubernetes").await?;
        let manifests = manifests.iter().map(spec).collect::<Result<Vec<_>, _>>()?;
        Ok(manifests
            .iter()
            .filter_map(Value::as_array)
            .flatten()
            .cloned()
            .collect())
    }

    /// False while a manifest that its config names has not been downloaded or read. Talos then
    /// lists only the rest.
    pub async fn has_all_manifests(&self) -> Result<bool, Error> {
        let wanted = self
            .get(
                "controlplane",
                "ExtraManifestsConfigs.kubernetes",
                "extra-manifests",
            )
            .await?;
        let listed = self.list("controlplane", "Manifests.kubernetes").await?;
        let is_listed = |entry: &Value| {
            let id = ["priority", "name"]
                .map(|key| entry[key].as_str().unwrap_or_default())
                .join("-");
            listed.iter().any(|resource| {
                resource
                    .metadata
                    .as_ref()
                    .is_some_and(|metadata| metadata.id == id)
            })
        };
        Ok(wanted["extraManifests"]
            .as_array()
            .into_iter()
            .flatten()
            .all(is_listed))
    }

    async fn get(&self, namespace: &str, kind: &str, id: &str) -> Result<Value, Error> {
        let request = GetRequest {
            namespace: namespace.into(),
            r#type: format!("{kind}.talos.dev"),
            id: id.into(),
        };
        let reply: GetResponse = self
            .unary(Kind::Read, "/cosi.resource.State/Get", request)
            .await?;
        spec(&reply.resource.ok_or_else(|| empty_reply(kind))?)
    }

    async fn list(&self, namespace: &str, kind: &str) -> Result<Vec<Resource>, Error> {
        let request = ListRequest {
            namespace: namespace.into(),
            r#type: format!("{kind}.talos.dev"),
        };
        let replies: Vec<ListResponse> = self
            .call(Kind::Read, "/cosi.resource.State/List", vec![request])
            .await?;
        Ok(replies
            .into_iter()
            .filter_map(|reply| reply.resource)
            .collect())
    }
}

fn spec(resource: &Resource) -> Result<Value, Error> {
    let documents = yaml::documents(resource.spec.as_ref().map_or("", |spec| &spec.yaml_spec));
    let documents = documents
        .map_err(|problem| Error::Unexpected(format!("a resource is not YAML: {problem}")))?;
    Ok(documents
        .first()
        .map(yaml::Node::expose_json)
        .unwrap_or_default())
}

fn updated(resource: &Resource) -> Option<Time> {
    time(resource.metadata.as_ref()?.updated?)
}

pub(super) fn time(stamp: prost_types::Timestamp) -> Option<Time> {
    Time::from_timestamp(stamp.seconds, stamp.nanos.try_into().ok()?)
}
