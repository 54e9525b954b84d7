//! Nodes and their pods.

use kedge_model::PodOwner;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::objects::{condition_holds, items, text};
use super::{Error, Server, unless_gone};
use kedge_base::Time;
use kedge_machineconfig::KubeComponent;
use kedge_model::{CordonAnnotation, KubeNode, Mark, Notes, Pod, PodVersions, StaticPod};

const HOLD: &str = "kedge/claim";
const MARK: &str = "kedge/mark";

pub enum Eviction {
    Accepted,
    /// With the server's reason, which names the disruption budget.
    Refused(String),
}

fn nodes() -> Request {
    Request::new("/api/v1/nodes")
}

pub fn pod_versions(pod: &Value) -> PodVersions {
    let annotations = pod["metadata"]["annotations"].as_object().into_iter().flatten();
    let versions = annotations.filter(|(key, _)| key.starts_with("talos.dev/") && key.ends_with("-version"));
    versions.map(|(key, value)| (key.clone(), text(value))).collect()
}

impl Server {
    pub async fn nodes(&self) -> Result<Vec<KubeNode>, Error> {
        let node = |node: &Value| {
            let (metadata, status) = (&node["metadata"], &node["status"]);
            let is_false = |kind| items(&status["conditions"]).any(|it| it["type"] == kind && it["status"] == "False");
            let created = text(&metadata["creationTimestamp"]).parse::<Time>();
            KubeNode {
                name: text(&metadata["name"]),
                resource_version: text(&metadata["resourceVersion"]),
                addresses: items(&status["addresses"])
                    .filter_map(|entry| entry["address"].as_str()?.parse().ok())
                    .collect(),
                ready: condition_holds(node, "Ready"),
                is_unreachable: !is_false("Ready") && !condition_holds(node, "Ready"),
                registered: created.ok(),
                has_had_cni: is_false("NetworkUnavailable"),
                boot_id: text(&status["nodeInfo"]["bootID"]),
                kubelet: text(&status["nodeInfo"]["kubeletVersion"]).parse().ok(),
                cordoned: node["spec"]["unschedulable"] == true,
                cordon_annotation: metadata["annotations"][HOLD]
                    .as_str()
                    .and_then(|hold| serde_json::from_str(hold).ok()),
                mark: metadata["annotations"][MARK].as_str().and_then(|mark| Notes(mark.to_owned()).mark()),
                pods: None,
            }
        };
        Ok(self.list(nodes(), ListParams::default()).await?.iter().map(node).collect())
    }

    pub async fn pods_on(&self, node: &str) -> Result<Vec<Pod>, Error> {
        let pods = self
            .list(Request::new("/api/v1/pods"), ListParams::default().fields(&format!("spec.nodeName={node}")))
            .await?;
        let owner = |metadata: &Value| {
            if items(&metadata["ownerReferences"]).any(|owner| owner["kind"] == "DaemonSet") {
                PodOwner::DaemonSet
            } else if !metadata["annotations"]["kubernetes.io/config.mirror"].is_null() {
                PodOwner::Kubelet
            } else if items(&metadata["ownerReferences"]).any(|owner| owner["controller"] == true) {
                PodOwner::Controller
            } else {
                PodOwner::Nothing
            }
        };
        let pod = |pod: &Value| Pod {
            namespace: text(&pod["metadata"]["namespace"]),
            name: text(&pod["metadata"]["name"]),
            terminating: !pod["metadata"]["deletionTimestamp"].is_null(),
            is_finished: matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")),
            owner: owner(&pod["metadata"]),
        };
        Ok(pods.iter().map(pod).collect())
    }

    pub async fn static_pods(&self) -> Result<Vec<StaticPod>, Error> {
        let request = Request::new("/api/v1/namespaces/kube-system/pods");
        let pod = |pod: &Value| {
            let component = KubeComponent::ALL
                .into_iter()
                .find(|known| pod["metadata"]["labels"]["k8s-app"] == known.to_string())?;
            let image = text(&pod["spec"]["containers"][0]["image"]);
            let tag = image.split('@').next()?.rsplit(':').next()?;
            let (node, ready) = (text(&pod["spec"]["nodeName"]), condition_holds(pod, "Ready"));
            Some(StaticPod { node, component, version: tag.parse().ok(), versions: pod_versions(pod), ready })
        };
        Ok(self
            .list(request, ListParams::default().labels("tier=control-plane"))
            .await?
            .iter()
            .filter_map(pod)
            .collect())
    }

    /// Writes the cordon and kedge's claim to it together, unless the Node has changed since it was read.
    pub async fn set_cordon(
        &self,
        node: &str,
        resource_version: &str,
        hold: Option<&CordonAnnotation>,
        cordon: bool,
    ) -> Result<(), Error> {
        let hold = hold.map(|hold| json!(hold).to_string());
        let patch = json!({
            "metadata": {"resourceVersion": resource_version, "annotations": {HOLD: hold}},
            "spec": {"unschedulable": cordon.then_some(true)},
        });
        self.patch_node(node, patch).await
    }

    pub async fn mark_node(&self, node: &str, mark: Option<&Mark>) -> Result<(), Error> {
        let mark = mark.map(|mark| Notes::default().with_mark(mark).0);
        self.patch_node(node, json!({"metadata": {"annotations": {MARK: mark}}})).await
    }

    async fn patch_node(&self, node: &str, patch: Value) -> Result<(), Error> {
        let params = PatchParams { field_manager: Some("kedge".into()), ..Default::default() };
        self.send(nodes().patch(node, &params, &Patch::Merge(patch))?).await.map(drop)
    }

    pub async fn evict(&self, pod: &Pod) -> Result<Eviction, Error> {
        let metadata = json!({"name": pod.name, "namespace": pod.namespace});
        let body = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata}).to_string();
        let pods = Request::new(format!("/api/v1/namespaces/{}/pods", pod.namespace));
        let request = pods.create_subresource("eviction", &pod.name, &PostParams::default(), body.into())?;
        let Err(error) = unless_gone(self.send(request).await) else { return Ok(Eviction::Accepted) };
        let Some(status) = error.status() else { return Err(error) };
        match status.details.iter().flat_map(|details| &details.causes).next() {
            // A namespace that is being deleted takes no evictions, and ends its pods itself.
            Some(cause) if cause.reason == "NamespaceTerminating" => Ok(Eviction::Accepted),
            // A pod under two budgets is refused with 500.
            cause if status.code == 429 || status.message.contains("PodDisruptionBudget") => {
                Ok(Eviction::Refused(cause.map_or(&status.message, |cause| &cause.message).clone()))
            }
            _ => Err(error),
        }
    }

    pub async fn delete_node(&self, node: &str) -> Result<(), Error> {
        unless_gone(self.send(nodes().delete(node, &DeleteParams::default())?).await).map(drop)
    }
}
