//! Whether an object has become what its spec asks for.

use serde_json::Value;

use super::objects::{condition_holds, items};
use kedge_model::ObjectId;

/// Why it has not, as words to follow its name.
pub fn unhealthy_reason(id: &ObjectId, object: &Value) -> Option<String> {
    let spec = &object["spec"];
    let status = &object["status"];
    let count = |key: &str| status[key].as_u64().unwrap_or(0);
    let lacks = |condition: &str| {
        (!condition_holds(object, condition)).then(|| format!("is not {condition}"))
    };
    let pods = |wanted: u64, updated: u64, ready: u64| {
        let is_manual = spec["updateStrategy"]["type"] == "OnDelete" || spec["paused"] == true;
        if updated < wanted && !is_manual {
            Some(format!("has updated {updated} of {wanted} pods"))
        } else if ready < wanted {
            Some(format!("has {ready} of {wanted} pods ready"))
        } else {
            None
        }
    };
    let replicas = spec["replicas"].as_u64().unwrap_or(1);
    let is_unobserved =
        status["observedGeneration"].as_u64() < object["metadata"]["generation"].as_u64();
    match (id.group(), &*id.kind) {
        _ if id.is_workload() && is_unobserved => {
            Some("has not been seen by its controller".into())
        }
        ("apps", "Deployment") => pods(
            replicas,
            count("updatedReplicas"),
            count("availableReplicas"),
        )
        .or_else(|| {
            (count("replicas") > count("updatedReplicas") && spec["paused"] != true)
                .then(|| "still has old pods".into())
        }),
        ("apps", "DaemonSet") => pods(
            count("desiredNumberScheduled"),
            count("updatedNumberScheduled"),
            count("numberAvailable"),
        ),
        ("apps", "StatefulSet") => {
            let held_back = spec["updateStrategy"]["rollingUpdate"]["partition"]
                .as_u64()
                .unwrap_or(0);
            pods(
                replicas,
                count("updatedReplicas") + held_back,
                count("readyReplicas"),
            )
        }
        ("batch", "Job") if spec["suspend"] != true => lacks("Complete"),
        ("", "Pod") if status["phase"] == "Succeeded" => None,
        ("", "Pod") => lacks("Ready"),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => lacks("Established"),
        _ if items(&status["conditions"]).any(|condition| condition["type"] == "Ready") => {
            lacks("Ready")
        }
        _ => None,
    }
}
