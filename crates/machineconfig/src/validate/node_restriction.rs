//! Labels and taints that Talos accepts, and Kubernetes then refuses. A worker writes to its Node as
//! its kubelet, which the admission plugin NodeRestriction holds to a few labels and no taints.

use crate::document::{self, Id};
use crate::{Feature, Inputs, Patch};
use kedge_base::Role;
use kedge_base::problem::Problem;
use kedge_base::yaml::Node;

const LABELS: [&str; 2] = ["machine.nodeLabels", "KubeNodeConfig.labels"];
const TAINTS: [&str; 2] = ["machine.nodeTaints", "KubeNodeConfig.taints"];
const LABEL_FLAGS: [&str; 2] = [
    "machine.kubelet.extraArgs.node-labels",
    "KubeletConfig.extraArgs.node-labels",
];
const REGISTERED_TAINTS: [&str; 2] = [
    "machine.kubelet.extraConfig.registerWithTaints",
    "KubeletConfig.config.registerWithTaints",
];
const KUBELET_LABELS: [&str; 11] = [
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];
const LABEL_HINT: &str =
    "use a prefix outside kubernetes.io and k8s.io, or set it with `kubectl label node`";

/// Warnings, since a cluster can turn the plugin off. None names a label, which may be secret.
pub fn refused_by_kubernetes(
    documents: &[Node],
    inputs: &Inputs,
    patches: &[Patch],
) -> Vec<Problem> {
    let mut warnings = Vec::new();
    let mut warn = |place: &str, key: Option<&str>, what: &str, hint: &str| {
        let (kind, mut path) = document::split(place);
        path.extend(key);
        let problem = Problem::new(format!("`{place}` {what}")).hint(hint);
        let written = document::find(documents, kind).and_then(|document| {
            let id = Id::of(document);
            patches.iter().rev().find_map(|it| it.place_of(&id, &path))
        });
        warnings.push(match written {
            Some((file, line)) => problem.in_file(file).at_line(line),
            None => problem,
        });
    };
    for place in LABEL_FLAGS {
        let flag = document::lookup(documents, place).and_then(Node::as_text);
        let mut labels = flag.into_iter().flat_map(|flag| flag.split(','));
        if labels.any(|label| is_reserved(label.split('=').next().unwrap_or(label).trim())) {
            let what = "has a reserved label, with which the kubelet does not start";
            warn(place, None, what, LABEL_HINT);
        }
    }
    if inputs.role != Role::Worker {
        return warnings;
    }
    for (place, key) in keys(documents, LABELS) {
        if is_reserved(key) {
            let what = "has a label that NodeRestriction forbids a worker to set, so it gets none of its labels";
            warn(place, Some(key), what, LABEL_HINT);
        }
    }
    for (place, key) in keys(documents, TAINTS) {
        if is_registered(documents, key) {
            continue;
        }
        // From that release on, the kubelet is registered with them.
        if Feature::MultiDocumentConfig.is_in(inputs.talos.minor()) {
            let what = "holds on a worker only if it joins with them: NodeRestriction forbids it to change its taints";
            warn(
                place,
                Some(key),
                what,
                "on a worker that has joined, also run `kubectl taint node`",
            );
        } else {
            let what = "has a taint, which NodeRestriction forbids a worker to set, so it gets none of its labels either";
            let hint = "use the kubelet's `registerWithTaints`, and `kubectl taint node` on a worker that has joined";
            warn(place, Some(key), what, hint);
        }
    }
    warnings
}

fn keys<'a>(
    documents: &'a [Node],
    places: [&'a str; 2],
) -> impl Iterator<Item = (&'a str, &'a str)> {
    places.into_iter().flat_map(|place| {
        let map = document::lookup(documents, place).and_then(Node::as_map);
        map.into_iter()
            .flatten()
            .map(move |(key, _)| (place, &**key))
    })
}

fn is_reserved(label: &str) -> bool {
    let Some((prefix, _)) = label.split_once('/') else {
        return false;
    };
    let is_under = |domain: &str| prefix == domain || prefix.ends_with(&format!(".{domain}"));
    (is_under("kubernetes.io") || is_under("k8s.io"))
        && !is_under("kubelet.kubernetes.io")
        && !is_under("node.kubernetes.io")
        && !KUBELET_LABELS.contains(&label)
}

/// The Node has it from the start, so Talos need not change anything.
fn is_registered(documents: &[Node], taint: &str) -> bool {
    REGISTERED_TAINTS
        .into_iter()
        .filter_map(|place| document::lookup(documents, place)?.as_list())
        .flatten()
        .any(|registered| document::text_at(registered, &["key"]) == Some(taint))
}
