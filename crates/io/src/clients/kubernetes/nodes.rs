//! Nodes and their pods.

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1 as policy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, ObjectMeta};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::objects::text;
use super::taints::taints_with;
use super::volumes::claims_of;
use super::{Error, Server, ignore_not_found};
use kedge_base::Time;
use kedge_machineconfig::KubeComponent;
use kedge_model::{
    CordonAnnotation, KubeNode, Mark, Notes, Pod, PodOwner, PodVersions, SOFT_TAINT, StaticPod,
    Topology,
};

const CORDON: &str = "kedge/claim";
const MARK: &str = "kedge/mark";

pub enum Eviction {
    Accepted,
    /// With the server's reason, which names the disruption budget.
    Refused(String),
}

pub(super) fn nodes() -> Request {
    Request::new("/api/v1/nodes")
}

/// The annotations in which Talos records which config and secrets a static pod was rendered from.
fn is_version_annotation(key: &str) -> bool {
    key.starts_with("talos.dev/") && key.ends_with("-version")
}

/// Of a static pod as Talos's own resource describes it.
pub fn pod_versions(pod: &Value) -> PodVersions {
    let annotations = pod["metadata"]["annotations"]
        .as_object()
        .into_iter()
        .flatten();
    let versions = annotations.filter(|(key, _)| is_version_annotation(key));
    versions
        .map(|(key, value)| (key.clone(), text(value)))
        .collect()
}

fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

fn to_node(node: core::Node) -> KubeNode {
    let metadata = node.metadata;
    let status = node.status.unwrap_or_default();
    let info = status.node_info.unwrap_or_default();
    let conditions = status.conditions.unwrap_or_default();
    let has_condition = |kind: &str, status: &str| {
        conditions
            .iter()
            .any(|it| it.type_ == kind && it.status == status)
    };
    let ready = conditions.iter().find(|it| it.type_ == "Ready");
    let time = |time: Option<&meta::Time>| Time::from_timestamp_micros(time?.0.as_microsecond());
    let label = |key| metadata.labels.as_ref()?.get(key).cloned();
    KubeNode {
        name: metadata.name.clone().unwrap_or_default(),
        resource_version: metadata.resource_version.clone().unwrap_or_default(),
        addresses: status
            .addresses
            .iter()
            .flatten()
            .filter_map(|entry| entry.address.parse().ok())
            .collect(),
        ready: has_condition("Ready", "True"),
        is_unreachable: !has_condition("Ready", "True") && !has_condition("Ready", "False"),
        registered: time(metadata.creation_timestamp.as_ref()),
        ready_since: ready.and_then(|it| time(it.last_transition_time.as_ref())),
        heartbeat: ready.and_then(|it| time(it.last_heartbeat_time.as_ref())),
        has_had_cni: has_condition("NetworkUnavailable", "False"),
        boot_id: info.boot_id,
        system_uuid: info.system_uuid.to_lowercase(),
        kubelet: info.kubelet_version.parse().ok(),
        has_soft_taint: node
            .spec
            .iter()
            .flat_map(|spec| spec.taints.iter().flatten())
            .any(|taint| taint.key == SOFT_TAINT),
        cordoned: node
            .spec
            .and_then(|spec| spec.unschedulable)
            .unwrap_or(false),
        cordon_annotation: annotation(&metadata, CORDON)
            .and_then(|json| serde_json::from_str(json).ok()),
        mark: annotation(&metadata, MARK).and_then(|mark| Notes(mark.to_owned()).mark()),
        pods: None,
        volumes: Vec::new(),
        topology: Topology {
            region: label(Topology::REGION),
            zone: label(Topology::ZONE),
        },
    }
}

fn to_pod(pod: core::Pod) -> Pod {
    let ignores_cordon = tolerates_cordon(&pod) || is_pinned(&pod.metadata);
    let claims = claims_of(&pod);
    let phase = pod.status.and_then(|status| status.phase);
    Pod {
        owner: pod_owner(&pod.metadata),
        namespace: pod.metadata.namespace.unwrap_or_default(),
        name: pod.metadata.name.unwrap_or_default(),
        uid: pod.metadata.uid.unwrap_or_default(),
        ignores_cordon,
        claims,
        terminating: pod.metadata.deletion_timestamp.is_some(),
        is_finished: matches!(phase.as_deref(), Some("Succeeded" | "Failed")),
    }
}

fn tolerates_cordon(pod: &core::Pod) -> bool {
    let is_unset_or = |field: &Option<String>, value: &str| {
        field
            .as_deref()
            .is_none_or(|field| field.is_empty() || field == value)
    };
    let mut tolerations = pod
        .spec
        .iter()
        .flat_map(|spec| spec.tolerations.iter().flatten());
    tolerations.any(|toleration| {
        is_unset_or(&toleration.key, "node.kubernetes.io/unschedulable")
            && is_unset_or(&toleration.effect, "NoSchedule")
            && is_unset_or(&toleration.value, "")
    })
}

/// Whoever made it has named its node. A node that the scheduler has chosen is no manager's field.
fn is_pinned(metadata: &ObjectMeta) -> bool {
    let managers = metadata.managed_fields.iter().flatten();
    managers
        .filter_map(|manager| manager.fields_v1.as_ref())
        .any(|fields| fields.0["f:spec"]["f:nodeName"].is_object())
}

fn pod_owner(metadata: &ObjectMeta) -> PodOwner {
    let owners = metadata.owner_references.as_deref().unwrap_or_default();
    if owners.iter().any(|owner| owner.kind == "DaemonSet") {
        PodOwner::DaemonSet
    } else if annotation(metadata, "kubernetes.io/config.mirror").is_some() {
        PodOwner::Kubelet
    } else if owners.iter().any(|owner| owner.controller == Some(true)) {
        PodOwner::Controller
    } else {
        PodOwner::Nothing
    }
}

/// None for a pod that runs none of the Kubernetes binaries.
fn to_static_pod(pod: core::Pod) -> Option<StaticPod> {
    let app = pod.metadata.labels.as_ref()?.get("k8s-app")?;
    let component = KubeComponent::ALL
        .into_iter()
        .find(|binary| binary.to_string() == *app)?;
    let spec = pod.spec.unwrap_or_default();
    let image = spec
        .containers
        .first()
        .and_then(|container| container.image.as_deref())
        .unwrap_or_default();
    let tag = image.split('@').next()?.rsplit(':').next()?;
    let annotations = pod.metadata.annotations.unwrap_or_default();
    let conditions = pod
        .status
        .and_then(|status| status.conditions)
        .unwrap_or_default();
    Some(StaticPod {
        node: spec.node_name.unwrap_or_default(),
        component,
        version: tag.parse().ok(),
        versions: annotations
            .into_iter()
            .filter(|(key, _)| is_version_annotation(key))
            .collect(),
        ready: conditions
            .iter()
            .any(|it| it.type_ == "Ready" && it.status == "True"),
    })
}

impl Server {
    async fn list_typed<T: Resource + DeserializeOwned>(
        &self,
        request: Request,
        params: ListParams,
    ) -> Result<Vec<T>, Error> {
        let mut objects = Vec::new();
        for object in self.list(request, params).await? {
            let name = text(&object["metadata"]["name"]);
            match serde_json::from_value(object) {
                Ok(object) => objects.push(object),
                Err(error) => {
                    return Err(Error::Unexpected(format!(
                        "cannot read the {} {name}: {error}",
                        T::KIND
                    )));
                }
            }
        }
        Ok(objects)
    }

    pub async fn nodes(&self) -> Result<Vec<KubeNode>, Error> {
        let nodes = self.list_typed(nodes(), ListParams::default()).await?;
        Ok(nodes.into_iter().map(to_node).collect())
    }

    pub(crate) async fn is_ready(&self, node: &str) -> Result<bool, Error> {
        let node = serde_json::from_value(self.node(node).await?);
        Ok(node.is_ok_and(|node| to_node(node).ready))
    }

    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, Error> {
        let selector = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let pods = self
            .list_typed(Request::new("/api/v1/pods"), selector)
            .await?;
        Ok(pods.into_iter().map(to_pod).collect())
    }

    pub async fn static_pods(&self) -> Result<Vec<StaticPod>, Error> {
        let request = Request::new("/api/v1/namespaces/kube-system/pods");
        let pods = self
            .list_typed(request, ListParams::default().labels("tier=control-plane"))
            .await?;
        Ok(pods.into_iter().filter_map(to_static_pod).collect())
    }

    /// Writes the cordon and kedge's claim to it together, unless the Node has changed since it was
    /// read.
    pub(crate) async fn set_cordon(
        &self,
        node: &str,
        resource_version: &str,
        annotation: Option<&CordonAnnotation>,
        cordon: bool,
    ) -> Result<(), Error> {
        let annotation = annotation.map(|annotation| json!(annotation).to_string());
        let is_claimed = annotation.is_some();
        let mut patch = json!({
            "metadata": {"resourceVersion": resource_version, "annotations": {CORDON: annotation}},
            "spec": {"unschedulable": cordon.then_some(true)},
        });
        if is_claimed && let Some(taints) = taints_with(&self.node(node).await?, false) {
            patch["spec"]["taints"] = taints;
        }
        self.patch_node(node, patch).await
    }

    pub(crate) async fn mark_node(&self, node: &str, mark: Option<&Mark>) -> Result<(), Error> {
        let mark = mark.map(|mark| Notes::default().with_mark(mark).0);
        self.patch_node(node, json!({"metadata": {"annotations": {MARK: mark}}}))
            .await
    }

    pub(crate) async fn label_node(&self, node: &str, topology: &Topology) -> Result<(), Error> {
        let labels = json!({Topology::REGION: topology.region, Topology::ZONE: topology.zone});
        self.patch_node(node, json!({"metadata": {"labels": labels}}))
            .await
    }

    pub(super) async fn patch_node(&self, node: &str, patch: Value) -> Result<(), Error> {
        let params = PatchParams {
            field_manager: Some("kedge".into()),
            ..Default::default()
        };
        self.send(nodes().patch(node, &params, &Patch::Merge(patch))?)
            .await
            .map(drop)
    }

    pub(crate) async fn evict(&self, pod: &Pod) -> Result<Eviction, Error> {
        let metadata = ObjectMeta {
            name: Some(pod.name.clone()),
            namespace: Some(pod.namespace.clone()),
            ..ObjectMeta::default()
        };
        let eviction = policy::Eviction {
            metadata,
            delete_options: None,
        };
        let body = serde_json::to_vec(&eviction).expect("an Eviction has a JSON form");
        let pods = Request::new(format!("/api/v1/namespaces/{}/pods", pod.namespace));
        let request =
            pods.create_subresource("eviction", &pod.name, &PostParams::default(), body)?;
        let Err(error) = ignore_not_found(self.send(request).await) else {
            return Ok(Eviction::Accepted);
        };
        let Some(status) = error.status() else {
            return Err(error);
        };
        match status
            .details
            .iter()
            .flat_map(|details| &details.causes)
            .next()
        {
            // A namespace that is being deleted takes no evictions, and ends its pods itself.
            Some(cause) if cause.reason == "NamespaceTerminating" => Ok(Eviction::Accepted),
            // A pod under two budgets is refused with 500.
            cause if status.code == 429 || status.message.contains("PodDisruptionBudget") => {
                Ok(Eviction::Refused(
                    cause
                        .map_or(&status.message, |cause| &cause.message)
                        .clone(),
                ))
            }
            _ => Err(error),
        }
    }

    pub(crate) async fn delete_node(&self, node: &str) -> Result<(), Error> {
        ignore_not_found(
            self.send(nodes().delete(node, &DeleteParams::default())?)
                .await,
        )
        .map(drop)
    }
}
