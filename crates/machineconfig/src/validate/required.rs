//! Documents that others depend on, and that a patch may have deleted.

use crate::{Patch, document};
use kedge_base::Role;
use kedge_base::problem::Problem;
use kedge_base::yaml::Node;

struct Requirement {
    kind: &'static str,
    /// Fields of the v1alpha1 document, any of which stands in for it.
    legacy: &'static [&'static str],
    needed_by: &'static str,
    control_plane_only: bool,
}

const REQUIREMENTS: [Requirement; 3] = [
    Requirement {
        kind: "KubeClusterConfig",
        legacy: &["cluster.controlPlane.endpoint"],
        needed_by: "KubeAPIServerCAConfig",
        control_plane_only: false,
    },
    Requirement {
        kind: "KubeEtcdEncryptionConfig",
        legacy: &[
            "cluster.secretboxEncryptionSecret",
            "cluster.aescbcEncryptionSecret",
        ],
        needed_by: "KubeAPIServerCAConfig",
        control_plane_only: true,
    },
    Requirement {
        kind: "DiscoveryIdentityConfig",
        legacy: &["cluster.id"],
        needed_by: "DiscoveryServiceConfig",
        control_plane_only: false,
    },
];

pub fn missing(documents: &[Node], role: Role, patches: &[Patch]) -> Vec<Problem> {
    let has_kind = |kind| document::find(documents, kind).is_some();
    let has_field = |place: &&str| document::lookup(documents, place).is_some();
    let mut problems = Vec::new();
    for requirement in &REQUIREMENTS {
        let Requirement {
            kind, needed_by, ..
        } = *requirement;
        let applies =
            has_kind(needed_by) && (role == Role::ControlPlane || !requirement.control_plane_only);
        if !applies || has_kind(kind) || requirement.legacy.iter().any(has_field) {
            continue;
        }
        let problem = Problem::new(format!("a config with `{needed_by}` also needs `{kind}`"));
        let deletion = patches
            .iter()
            .rev()
            .find_map(|patch| patch.deletion_of(kind, &[]));
        problems.push(match deletion {
            Some((file, line)) => problem.in_file(file).at_line(line).hint("do not delete it"),
            None => problem,
        });
    }
    problems
}
